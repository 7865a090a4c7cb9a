//! `brine-minion`

use std::process::ExitCode;

use anyhow::Result;
use brine_common::cli::CommonFlags;
use brine_common::config::Role;
use brine_common::logging::Program;
use clap::Parser;

use crate::config::Config;

/// Runs the Brine minion in the foreground
#[derive(Parser)]
#[command(name = "brine-minion", version)]
struct Flags {
    #[command(flatten)]
    common: CommonFlags,
}

pub fn main() -> Result<ExitCode> {
    let config = Config::read(Flags::parse().common.start(Role::Minion, Program::Service)?)?;
    brine_common::service::run(1, crate::service::run(config))?;
    Ok(ExitCode::SUCCESS)
}
