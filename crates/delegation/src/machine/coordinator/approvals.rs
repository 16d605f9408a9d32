//! What the members have said of one epoch of a coordinator's chain.

#[derive(Clone, Default)]
pub struct Standing {
    /// The last link that it has been sent.
    pub sent: Option<u64>,
    /// The last that it has checked, and those that it objects to.
    pub checked: u64,
    pub objections: Vec<(u64, String)>,
    /// The last of its own links that it has been asked to confirm, and the last that it has.
    pub asked: u64,
    pub granted: u64,
}

pub enum Judgement<'a> {
    Open,
    Endorsed,
    /// So many object that it cannot be endorsed. This is the first one's reason.
    Vetoed(&'a str),
}

pub struct Approvals {
    pub members: Vec<Standing>,
    needed: usize,
}

impl Approvals {
    pub fn new(members: usize, needed: usize) -> Self {
        Self {
            members: vec![Standing::default(); members],
            needed,
        }
    }

    pub fn reset(&mut self) {
        self.members.fill(Standing::default());
    }

    /// The members that have yet to check a link.
    pub fn silent(&self, position: u64) -> Vec<usize> {
        (0..self.members.len())
            .filter(|&it| self.members[it].checked < position)
            .collect()
    }

    /// When the answers are `overdue`, and enough have come to endorse it, no more are waited for.
    pub fn judge(&self, position: u64, overdue: bool) -> Judgement<'_> {
        let (mut endorsers, mut objectors, mut reason) = (0, 0, None);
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
            _ if endorsers >= self.needed => Judgement::Endorsed,
            Some(why) if objectors > self.members.len() - self.needed => Judgement::Vetoed(why),
            Some(why) if overdue && endorsers + objectors >= self.needed => Judgement::Vetoed(why),
            _ => Judgement::Open,
        }
    }
}
