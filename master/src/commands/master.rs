//! `brine-master`

use std::process::ExitCode;

use anyhow::Result;
use brine_common::cli::CommonFlags;
use brine_common::config::Role;
use brine_common::logging::Program;
use clap::Parser;

use crate::config::Config;

/// The most I/O threads that a master uses. Disk and CPU work has threads of its own.
const IO_THREADS: usize = 8;

/// Runs the Brine master in the foreground
#[derive(Parser)]
#[command(name = "brine-master", version)]
struct Flags {
    #[command(flatten)]
    common: CommonFlags,
}

pub fn main() -> Result<ExitCode> {
    let config = Config::read(&Flags::parse().common.start(Role::Master, Program::Service)?)?;
    let threads =
        std::thread::available_parallelism().map_or(2, |cores| cores.get().clamp(2, IO_THREADS));
    brine_common::service::run(threads, crate::service::run(config))?;
    Ok(ExitCode::SUCCESS)
}
