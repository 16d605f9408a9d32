//! What an operator has: metrics, `top`, `doctor`, logs, and a server that copes with its host.

mod children;
mod clock;
mod doctor;
mod host;
mod manual;
mod metrics;
mod service;
mod terminal;
