//! The production state machines of a delegation group, on a simulated network and a model of one
//! stream.

mod group;
mod random_faults;
mod scenarios;
mod stream;
