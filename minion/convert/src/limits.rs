//! The limits that a converter sets on its own process, and the errors for exceeding them.

use std::os::unix::process::ExitStatusExt;
use std::process::ExitStatus;

use nix::sys::prctl;
use nix::sys::resource::{Resource, getrlimit, setrlimit};
use nix::sys::signal::Signal;

pub(crate) const STACK_BYTES: usize = 16 << 20;

const MEMORY_BYTES: u64 = 1 << 30;

/// The processor time for any input. Each MiB adds a second.
const BASE_SECONDS: u64 = 5;

pub(crate) fn limit_memory() -> nix::Result<()> {
    // Exceeding a limit is fatal, and must not dump the input to disk.
    prctl::set_dumpable(false)?;
    lower(Resource::RLIMIT_CORE, 0)?;
    lower(Resource::RLIMIT_DATA, MEMORY_BYTES)
}

pub(crate) fn limit_time(input_bytes: u64) -> nix::Result<()> {
    lower(Resource::RLIMIT_CPU, BASE_SECONDS + (input_bytes >> 20))
}

fn lower(resource: Resource, limit: u64) -> nix::Result<()> {
    let (soft, hard) = getrlimit(resource)?;
    setrlimit(resource, soft.min(limit), hard)
}

/// The limit that a converter exceeded, if that is why it ended.
pub fn exceeded(status: ExitStatus) -> Option<&'static str> {
    match Signal::try_from(status.signal()?).ok()? {
        Signal::SIGXCPU => Some("exceeded its time limit of 5 s, plus 1 s for each MiB of input"),
        Signal::SIGABRT | Signal::SIGSEGV => {
            Some("exceeded its memory limit of 1 GiB, or recursed too deeply")
        }
        _ => None,
    }
}
