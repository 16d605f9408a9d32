//! The one way for a test to skip work that the machine cannot do.
//!
//! A plain `cargo test` prints each skip and passes. If `EMBARCADERO_ALLOWED_SKIPS` is set, it is a
//! space-separated list of the needs that the machine is known to lack, and any other skip fails
//! its test. `.ci/run` sets the variable from probes of its own, and `tuning/test.sh` obeys it too.

use std::fmt::Display;
use std::io::Write;

/// Reports that the calling test leaves out some or all of its checks. `need` is a short name for
/// what the machine lacks, such as `io-uring`.
///
/// # Panics
/// If `EMBARCADERO_ALLOWED_SKIPS` is set and does not list `need`.
#[track_caller]
pub fn skip(need: &str, reason: impl Display) {
    let allowed = std::env::var("EMBARCADERO_ALLOWED_SKIPS").ok();
    let reason = reason.to_string();
    let reason = reason.trim_end();
    assert!(
        is_allowed(need, allowed.as_deref()),
        "this test needs {need}, which EMBARCADERO_ALLOWED_SKIPS does not list: {reason}"
    );
    let thread = std::thread::current();
    let test = thread.name().unwrap_or("a test");
    let line = format!("skipped {test}, which needs {need}: {reason}\n");
    // The test harness hides what a passing test writes with `eprintln!`, but not a direct write.
    let _ = std::io::stderr().write_all(line.as_bytes());
}

fn is_allowed(need: &str, allowed: Option<&str>) -> bool {
    allowed.is_none_or(|list| list.split_whitespace().any(|entry| entry == need))
}

#[test]
fn a_list_allows_only_the_needs_that_it_names() {
    assert!(is_allowed("root", None));
    assert!(is_allowed("root", Some("huge-pages root")));
    assert!(!is_allowed("root", Some("huge-pages rootless")));
    assert!(!is_allowed("root", Some("")));
}
