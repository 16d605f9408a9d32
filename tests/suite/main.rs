//! The product's promises, checked from outside. It is one program, so that it links once.

mod commands;
mod faults;
mod limits;
mod model;
mod ordering;
mod publisher;
mod reader;
mod resources;
mod support;
