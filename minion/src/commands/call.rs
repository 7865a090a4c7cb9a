//! `brine-call`

use std::process::ExitCode;
use std::sync::Arc;
use std::time::Duration;

use anyhow::Result;
use brine_common::cli::CommonFlags;
use brine_common::config::Role;
use brine_common::logging::Program;
use brine_common::output::OutputFlags;
use brine_common::{arguments, service};
use clap::Parser;
use serde_json::json;

use crate::config::Config;
use crate::functions::{self, Host};

/// Runs one function on this host, with or without the service
#[derive(Parser)]
#[command(name = "brine-call", version)]
struct Flags {
    #[command(flatten)]
    common: CommonFlags,
    #[command(flatten)]
    output: OutputFlags,
    /// Use no master
    #[arg(long)]
    local: bool,
    /// How long to wait for a master that is silent
    #[arg(short, long, value_name = "SECONDS", default_value = "2", value_parser = brine_common::cli::seconds)]
    timeout: Duration,
    /// Such as event.send
    function: String,
    /// Its arguments, as VALUE or NAME=VALUE
    #[arg(allow_negative_numbers = true)]
    arguments: Vec<String>,
}

pub fn main() -> Result<ExitCode> {
    let flags = Flags::parse();
    let config = Config::read(flags.common.start(Role::Minion, Program::Client)?)?;
    let mut printer = flags.output.open()?;
    let call = arguments::parse(&flags.function, &flags.arguments);
    let host = Host::one_shot(Arc::new(config), flags.local, flags.timeout);
    let outcome = service::run(1, async { Ok(functions::run(call, host).await) })?;
    printer.print(&json!({"local": outcome.value}))?;
    Ok(if outcome.retcode == 0 { ExitCode::SUCCESS } else { ExitCode::FAILURE })
}
