//! The operator's tools (metrics, `top`, `doctor` and logs), and how a server copes with its host.

mod children;
mod clock;
mod doctor;
mod early_stop;
mod host;
mod manual;
mod metrics;
mod service;
mod terminal;
