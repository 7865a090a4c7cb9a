//! The `brine-minion` command line.

use std::process::ExitCode;

use anyhow::Result;
use brine_runtime::cli;
use brine_runtime::config::describe::Chapter;
use brine_runtime::config::{Role, Settings};
use brine_runtime::daemon::{self, DaemonFlags, Systemd};
use clap::Parser;

use crate::daemon::{Config, ParentProcess, builtin_functions};
use crate::states::declared_states;

/// Runs the Brine minion in the foreground
#[derive(Parser)]
#[command(name = "brine-minion", version)]
struct Flags {
    #[command(flatten)]
    daemon_flags: DaemonFlags,
    /// On SIGTERM, let running jobs finish in the background, so that a job can restart the daemon
    #[arg(long)]
    finish_jobs: bool,
}

#[allow(unsafe_code)]
pub fn main() -> Result<ExitCode> {
    if let Some(outcome) = super::agent::run_if_requested() {
        return outcome;
    }
    let Flags { daemon_flags, finish_jobs } = cli::parse();
    // SAFETY: the program has only just begun, and has started no thread.
    let (systemd, parent) = unsafe {
        (
            Systemd::take_from_environment(),
            finish_jobs.then(|| ParentProcess::fork_daemon()).transpose()?,
        )
    };
    let check = |settings: &Settings| Config::read_strictly(settings.clone()).map(drop);
    if let Some((settings, reloads)) = daemon_flags.start(Role::Minion, check, help_sections)? {
        let config = Config::read(settings)?;
        anyhow::ensure!(
            !config.exec.masters.are_disabled,
            "the daemon needs a master, and `master_type` is `disable`; use brine-call on this host"
        );
        daemon::run(1, crate::daemon::run(config, reloads, systemd, parent))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn help_sections() -> Vec<Chapter> {
    let (functions, states) = (builtin_functions(), declared_states());
    vec![
        ("Functions", documented(functions.names(), |name| functions.documentation(name))),
        ("States", documented(states.names(), |name| states.documentation(name))),
    ]
}

fn documented(
    names: Vec<String>,
    documentation: impl Fn(&str) -> Option<String>,
) -> Vec<(String, String)> {
    names.into_iter().filter_map(|name| documentation(&name).map(|text| (name, text))).collect()
}
