//! `brine-master`

use std::process::ExitCode;
use std::thread::available_parallelism;

use anyhow::Result;
use brine_common::cli;
use brine_common::config::Role;
use brine_common::service::{self, Chapter, ServiceFlags, Systemd};
use clap::Parser;

use crate::config::Config;
use crate::runners::RUNNERS;

/// The most I/O threads that a master uses. Disk and CPU work has threads of its own.
const IO_THREADS: usize = 8;

/// Runs the Brine master in the foreground
#[derive(Parser)]
#[command(name = "brine-master", version)]
struct Flags {
    #[command(flatten)]
    service: ServiceFlags,
}

pub fn main() -> Result<ExitCode> {
    // SAFETY: the program has only just begun, and has started no thread.
    #[allow(unsafe_code)]
    let systemd = unsafe { Systemd::take_from_environment() };
    let Flags { service } = cli::parse();
    let check = |settings: &_| Config::read_strictly(settings).map(drop);
    if let Some((settings, reloads)) = service.start(Role::Master, check, chapters)? {
        let config = Config::read(&settings)?;
        let threads = available_parallelism().map_or(2, |cores| cores.get().clamp(2, IO_THREADS));
        service::run(threads, crate::service::run(config, reloads, systemd))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn chapters() -> Vec<Chapter> {
    let runners = RUNNERS.entries().map(|runner| (runner.name, runner.documentation()));
    vec![("Functions of `brine-run`", runners.collect())]
}
