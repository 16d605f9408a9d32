//! Many sorted, doubly linked lists that share one preallocated array of nodes.
//!
//! Each list remembers its last insertion, and searches from there. Batches arrive in ascending
//! sequences, one from each lane, so a search nearly always takes one or two steps.

/// The index of a node in its [`SortedListArena`].
pub type Node = u32;

const NIL: Node = Node::MAX;

/// A handle to one list, whose nodes are stored in a [`SortedListArena`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub struct List {
    head: Node,
    finger: Node,
}

impl List {
    pub const EMPTY: Self = Self {
        head: NIL,
        finger: NIL,
    };

    pub fn is_empty(self) -> bool {
        self.head == NIL
    }

    pub fn first(self) -> Option<Node> {
        some(self.head)
    }
}

struct Cell<T> {
    key: u64,
    previous: Node,
    next: Node,
    value: T,
}

/// Stores the nodes of many [`SortedList`]s.
pub struct Lists<T> {
    cells: Vec<Cell<T>>,
    free: Node,
    len: u32,
    capacity: u32,
}

fn some(node: Node) -> Option<Node> {
    (node != NIL).then_some(node)
}

impl<T: Copy> Lists<T> {
    pub fn new(capacity: u32) -> Self {
        Self {
            cells: Vec::with_capacity(capacity as usize),
            free: NIL,
            len: 0,
            capacity,
        }
    }

    pub fn has_room(&self) -> bool {
        self.len < self.capacity
    }

    pub fn key(&self, node: Node) -> u64 {
        self.cells[node as usize].key
    }

    /// Changes a node's key. The caller must keep the list sorted.
    pub fn set_key(&mut self, node: Node, key: u64) {
        self.cells[node as usize].key = key;
    }

    pub fn value(&self, node: Node) -> &T {
        &self.cells[node as usize].value
    }

    pub fn value_mut(&mut self, node: Node) -> &mut T {
        &mut self.cells[node as usize].value
    }

    pub fn next(&self, node: Node) -> Option<Node> {
        some(self.cells[node as usize].next)
    }

    /// The node after `node`, or the list's first node if `node` is `None`.
    pub fn after(&self, list: List, node: Option<Node>) -> Option<Node> {
        node.map_or(list.first(), |node| self.next(node))
    }

    /// The last node whose key is at most `key`.
    pub fn floor(&self, list: List, key: u64) -> Option<Node> {
        if key < self.key(list.first()?) {
            return None;
        }
        let mut node = list.finger;
        while self.key(node) > key {
            node = self.cells[node as usize].previous;
        }
        while let Some(next) = self.next(node).filter(|&next| self.key(next) <= key) {
            node = next;
        }
        Some(node)
    }

    /// Inserts a node after `floor`, which must be the [`floor`](Self::floor) of `key`.
    ///
    /// The array grows beyond its capacity if it must, which replay relies on. A running sequencer
    /// must not allocate, so it checks [`has_room`](Self::has_room) first.
    pub fn insert(&mut self, list: &mut List, floor: Option<Node>, key: u64, value: T) -> Node {
        let next = self.after(*list, floor).unwrap_or(NIL);
        let cell = Cell {
            key,
            previous: floor.unwrap_or(NIL),
            next,
            value,
        };
        let node = match some(self.free) {
            Some(node) => {
                self.free = std::mem::replace(&mut self.cells[node as usize], cell).next;
                node
            }
            None => {
                self.cells.push(cell);
                self.cells.len() as Node - 1
            }
        };
        self.link(list, floor.unwrap_or(NIL), node);
        self.link(list, node, next);
        list.finger = node;
        self.len += 1;
        node
    }

    pub fn remove(&mut self, list: &mut List, node: Node) -> T {
        let Cell {
            previous,
            next,
            value,
            ..
        } = self.cells[node as usize];
        self.link(list, previous, next);
        if list.finger == node {
            list.finger = if next == NIL { previous } else { next };
        }
        self.cells[node as usize].next = std::mem::replace(&mut self.free, node);
        self.len -= 1;
        value
    }

    fn link(&mut self, list: &mut List, left: Node, right: Node) {
        match some(left) {
            Some(left) => self.cells[left as usize].next = right,
            None => list.head = right,
        }
        if let Some(right) = some(right) {
            self.cells[right as usize].previous = left;
        }
    }
}
