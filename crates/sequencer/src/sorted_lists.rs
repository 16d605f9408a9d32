//! Many sorted, doubly linked lists that share one preallocated array of nodes.
//!
//! Each list remembers its last insertion, and searches from there. Batches arrive in ascending
//! sequences, one from each lane, so a search nearly always takes one or two steps.

/// The index of a node in its [`SortedListArena`].
pub type ListNodeId = u32;

const NIL: ListNodeId = ListNodeId::MAX;

/// A handle to one list, whose nodes are stored in a [`SortedListArena`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct SortedList {
    head: ListNodeId,
    last_inserted: ListNodeId,
}

impl SortedList {
    pub const EMPTY: Self = Self {
        head: NIL,
        last_inserted: NIL,
    };

    #[inline]
    pub fn is_empty(self) -> bool {
        self.head == NIL
    }

    #[inline]
    pub fn first(self) -> Option<ListNodeId> {
        non_nil(self.head)
    }
}

/// One element of a list. A free node uses `next` for the list of free nodes.
struct ListNode<T> {
    key: u64,
    previous: ListNodeId,
    next: ListNodeId,
    value: T,
}

/// Stores the nodes of many [`SortedList`]s.
pub struct SortedListArena<T> {
    nodes: Vec<ListNode<T>>,
    /// The first free node.
    free: ListNodeId,
    len: u32,
    capacity: u32,
}

#[inline]
fn non_nil(node: ListNodeId) -> Option<ListNodeId> {
    (node != NIL).then_some(node)
}

impl<T: Copy> SortedListArena<T> {
    pub fn new(capacity: u32) -> Self {
        Self {
            nodes: Vec::with_capacity(capacity as usize),
            free: NIL,
            len: 0,
            capacity,
        }
    }

    pub fn has_room(&self) -> bool {
        self.len < self.capacity
    }

    pub fn key(&self, node: ListNodeId) -> u64 {
        self.nodes[node as usize].key
    }

    /// Changes a node's key. The caller must keep the list sorted.
    pub fn set_key(&mut self, node: ListNodeId, key: u64) {
        self.nodes[node as usize].key = key;
    }

    pub fn value(&self, node: ListNodeId) -> &T {
        &self.nodes[node as usize].value
    }

    pub fn value_mut(&mut self, node: ListNodeId) -> &mut T {
        &mut self.nodes[node as usize].value
    }

    pub fn next(&self, node: ListNodeId) -> Option<ListNodeId> {
        non_nil(self.nodes[node as usize].next)
    }

    /// The node after `node`, or the list's first node if `node` is `None`.
    pub fn after(&self, list: SortedList, node: Option<ListNodeId>) -> Option<ListNodeId> {
        node.map_or(list.first(), |node| self.next(node))
    }

    /// The last node whose key is at most `key`.
    pub fn floor(&self, list: SortedList, key: u64) -> Option<ListNodeId> {
        if key < self.key(list.first()?) {
            return None;
        }
        let mut node = list.last_inserted;
        while self.key(node) > key {
            node = self.nodes[node as usize].previous;
        }
        while let Some(next) = self.next(node)
            && self.key(next) <= key
        {
            node = next;
        }
        Some(node)
    }

    /// Inserts a node after `floor`, which must be the [`floor`](Self::floor) of `key`.
    ///
    /// The array grows beyond its capacity if it must, which replay relies on. A running sequencer
    /// must not allocate, so it checks [`has_room`](Self::has_room) first.
    pub fn insert(
        &mut self,
        list: &mut SortedList,
        floor: Option<ListNodeId>,
        key: u64,
        value: T,
    ) -> ListNodeId {
        let next = self.after(*list, floor).unwrap_or(NIL);
        let new = ListNode {
            key,
            previous: floor.unwrap_or(NIL),
            next,
            value,
        };
        let node = match non_nil(self.free) {
            Some(node) => {
                self.free = self.nodes[node as usize].next;
                self.nodes[node as usize] = new;
                node
            }
            None => {
                self.nodes.push(new);
                self.nodes.len() as ListNodeId - 1
            }
        };
        self.link(list, floor.unwrap_or(NIL), node);
        self.link(list, node, next);
        list.last_inserted = node;
        self.len += 1;
        node
    }

    pub fn remove(&mut self, list: &mut SortedList, node: ListNodeId) -> T {
        let ListNode {
            previous,
            next,
            value,
            ..
        } = self.nodes[node as usize];
        self.link(list, previous, next);
        if list.last_inserted == node {
            list.last_inserted = if next == NIL { previous } else { next };
        }
        self.nodes[node as usize].next = self.free;
        self.free = node;
        self.len -= 1;
        value
    }

    fn link(&mut self, list: &mut SortedList, left: ListNodeId, right: ListNodeId) {
        match non_nil(left) {
            Some(left) => self.nodes[left as usize].next = right,
            None => list.head = right,
        }
        if let Some(right) = non_nil(right) {
            self.nodes[right as usize].previous = left;
        }
    }
}
