//! Counts the members' endorsements and confirmations for one epoch of a coordinator's chain.

/// How far one member has been sent, has checked and has confirmed the chain.
#[derive(Clone, Default)]
pub struct MemberApproval {
    /// The last link sent to the member.
    pub sent: Option<u64>,
    /// The last link that the member has checked.
    pub checked: u64,
    /// The links that the member objects to, by position, with its reasons.
    pub objections: Vec<(u64, String)>,
    /// The last of the member's own links that it has been asked to confirm.
    pub confirm_requested: u64,
    /// The last link that the member has confirmed.
    pub granted: u64,
}

pub enum EndorsementResult<'a> {
    Undecided,
    Endorsed,
    /// So many members object that the link cannot be endorsed. Holds the first objector's reason.
    Vetoed(&'a str),
}

pub struct ChainApprovals {
    pub members: Vec<MemberApproval>,
    needed: usize,
}

impl ChainApprovals {
    pub fn new(members: usize, needed: usize) -> Self {
        Self {
            members: vec![MemberApproval::default(); members],
            needed,
        }
    }

    pub fn reset(&mut self) {
        self.members.fill(MemberApproval::default());
    }

    /// The members that have yet to check a link.
    pub fn yet_to_check(&self, position: u64) -> Vec<usize> {
        (0..self.members.len())
            .filter(|&it| self.members[it].checked < position)
            .collect()
    }

    /// Counts the endorsements of a link. If answers are `overdue` and as many members have answered
    /// as must endorse, the silent members are not waited for, and an objection is a veto.
    pub fn tally(&self, position: u64, overdue: bool) -> EndorsementResult<'_> {
        let mut endorsers = 0;
        let mut objectors = 0;
        let mut reason = None;
        for member in self
            .members
            .iter()
            .filter(|member| member.checked >= position)
        {
            match member
                .objections
                .binary_search_by_key(&position, |objection| objection.0)
            {
                Ok(index) => {
                    objectors += 1;
                    reason.get_or_insert(member.objections[index].1.as_str());
                }
                Err(_) => endorsers += 1,
            }
        }
        match reason {
            _ if endorsers >= self.needed => EndorsementResult::Endorsed,
            Some(why) if objectors > self.members.len() - self.needed => {
                EndorsementResult::Vetoed(why)
            }
            Some(why) if overdue && endorsers + objectors >= self.needed => {
                EndorsementResult::Vetoed(why)
            }
            _ => EndorsementResult::Undecided,
        }
    }
}
