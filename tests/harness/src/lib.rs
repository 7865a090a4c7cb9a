//! Runs real masters, minions and clients on loopback, for the tests, the benchmark and the demo.
//!
//! Any failure panics and prints the relevant logs.

mod api;
mod command;
mod digests;
mod fleet;
mod mesh;
mod process;
mod relay;
mod repository;
mod roles;
mod sandbox;
mod server;
mod site;
mod small_disk;
pub mod standard_resource;
pub mod supervisor;

use std::io::Write;
use std::path::{Path, PathBuf};
use std::sync::LazyLock;
use std::time::{Duration, Instant};

pub use api::{Answer, Api, EventStream, Sse};
pub use command::{Outcome, previous_release, program};
pub use digests::{wait_for_equal_digests, wait_until_formed};
pub use fleet::Fleet;
pub use mesh::Mesh;
pub use process::{Daemon, memory_of, spawn_tied};
pub use relay::Relay;
pub use repository::Repository;
pub use roles::{Master, Minion};
pub use sandbox::Sandbox;
pub use sandbox::namespaces::Privilege;
pub use server::Server;
pub use site::{Site, StateRun, write_tree};
pub use small_disk::SmallDisk;

/// Far longer than any wait takes. It only keeps a broken test from hanging. Set
/// `BRINE_TEST_TIMEOUT=SECONDS` to shorten it while debugging.
static TIMEOUT: LazyLock<Duration> = LazyLock::new(|| {
    let chosen = std::env::var("BRINE_TEST_TIMEOUT").ok().and_then(|text| text.parse().ok());
    Duration::from_secs(chosen.unwrap_or(90))
});

/// Polls `check` until it returns `Some`.
#[track_caller]
pub fn wait_for<T>(what: &str, mut check: impl FnMut() -> Option<T>) -> T {
    let began = Instant::now();
    loop {
        if let Some(found) = check() {
            return found;
        }
        assert!(began.elapsed() < *TIMEOUT, "gave up waiting for {what}");
        std::thread::sleep(
            (began.elapsed() / 20).clamp(Duration::from_millis(2), Duration::from_millis(200)),
        );
    }
}

/// Polls `check` until it returns true.
#[track_caller]
pub fn wait_until(what: &str, mut check: impl FnMut() -> bool) {
    wait_for(what, || check().then_some(()));
}

/// Skips the rest of the test unless the condition holds, by returning `()` or `None`. The other
/// arguments format what the test needs. In CI it fails the test instead.
#[macro_export]
macro_rules! require {
    ($condition:expr, $($need:tt)+) => {
        if !$condition {
            $crate::report_skip(&format!($($need)+));
            return Default::default();
        }
    };
}

#[doc(hidden)]
#[track_caller]
pub fn report_skip(need: &str) {
    let thread = std::thread::current();
    let test = thread.name().unwrap_or_default();
    assert!(std::env::var_os("CI").is_none(), "{test} needs {need}");
    // The test runner captures `eprintln!`, and shows it only for a test that fails.
    let _ = writeln!(std::io::stderr(), "{test} is skipped: it needs {need}");
}

/// Resolves a path relative to the repository root.
pub fn repo_path(path: &str) -> PathBuf {
    Path::new(env!("CARGO_MANIFEST_DIR")).join("../..").join(path)
}

/// Whether tests should rewrite their golden files instead of comparing with them.
pub fn is_rewriting() -> bool {
    std::env::var_os("BRINE_REWRITE").is_some()
}
