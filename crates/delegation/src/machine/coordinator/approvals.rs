//! Counts the members' endorsements and confirmations for one epoch of a coordinator's chain.

use crate::machine::message::EndorsementObjection;

/// How far one member has been sent, has checked and has confirmed the chain.
#[derive(Clone, Default)]
pub struct MemberEndorsementProgress {
    /// The last link sent to the member.
    pub sent: Option<u64>,
    /// The last link that the member has checked.
    pub checked: u64,
    /// The member's objections, in the order of their positions.
    pub objections: Vec<EndorsementObjection>,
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

/// Every member's answers in the current epoch.
pub struct GroupEndorsementProgress {
    pub members: Vec<MemberEndorsementProgress>,
    /// The number of endorsements that a link needs.
    needed: usize,
}

impl GroupEndorsementProgress {
    pub fn new(members: usize, needed: usize) -> Self {
        Self {
            members: vec![MemberEndorsementProgress::default(); members],
            needed,
        }
    }

    pub fn reset(&mut self) {
        self.members.fill(MemberEndorsementProgress::default());
    }

    /// The members that have yet to check a link.
    pub fn yet_to_check(&self, position: u64) -> Vec<usize> {
        (0..self.members.len())
            .filter(|&member| self.members[member].checked < position)
            .collect()
    }

    /// Counts the endorsements of a link. If answers are `overdue`, and as many members have
    /// answered as must endorse, the silent members are not waited for and an objection is a veto.
    pub fn tally(&self, position: u64, overdue: bool) -> EndorsementResult<'_> {
        let mut endorsers = 0;
        let mut objectors = 0;
        let mut first_reason = None;
        for member in &self.members {
            if member.checked < position {
                continue;
            }
            let objections = &member.objections;
            match objections.binary_search_by_key(&position, |objection| objection.position) {
                Ok(index) => {
                    objectors += 1;
                    first_reason.get_or_insert(objections[index].reason.as_str());
                }
                Err(_) => endorsers += 1,
            }
        }
        if endorsers >= self.needed {
            return EndorsementResult::Endorsed;
        }
        let Some(reason) = first_reason else {
            return EndorsementResult::Undecided;
        };
        let cannot_be_endorsed = objectors > self.members.len() - self.needed;
        if cannot_be_endorsed || overdue && endorsers + objectors >= self.needed {
            EndorsementResult::Vetoed(reason)
        } else {
            EndorsementResult::Undecided
        }
    }
}
