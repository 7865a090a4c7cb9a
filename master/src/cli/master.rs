//! The `brine-master` command.

use std::path::{Path, PathBuf};
use std::process::ExitCode;
use std::thread::available_parallelism;

use anyhow::{Context, Result};
use brine_runtime::cli;
use brine_runtime::config::describe::Chapter;
use brine_runtime::config::{Paths, Role};
use brine_runtime::daemon::{self, DaemonFlags, Systemd};
use brine_runtime::terminal::sanitize;
use clap::Parser;
use clap::builder::PossibleValuesParser;

use crate::api::backup;
use crate::api::runners::RUNNERS;
use crate::data_dir::RESETTABLE;
use crate::server::config::Config;

/// Disk and CPU work runs on separate threads, which this does not limit.
const MAX_IO_THREADS: usize = 8;

/// Runs the Brine master in the foreground
#[derive(Parser)]
#[command(name = "brine-master", version)]
struct Flags {
    #[command(flatten)]
    daemon_flags: DaemonFlags,
    /// Replace this master's data with a backup, keep the old data, and exit
    #[arg(long, value_name = "DIR", conflicts_with_all = ["check_config", "describe"])]
    restore: Option<PathBuf>,
    /// Replace a damaged or missing database with an empty one, and exit
    #[arg(
        long,
        value_name = "DATABASE",
        value_parser = PossibleValuesParser::new(RESETTABLE.map(|(name, _)| name)),
        conflicts_with_all = ["check_config", "describe", "restore"]
    )]
    reset: Option<String>,
}

pub fn main() -> Result<ExitCode> {
    if std::env::args_os().nth(1).is_some_and(|flag| flag == brine_signin::PAM_CHILD_FLAG) {
        return brine_signin::run_pam_child().map(|()| ExitCode::SUCCESS);
    }
    // SAFETY: the program has only just begun, and has started no thread.
    #[allow(unsafe_code)]
    let systemd = unsafe { Systemd::take_from_environment() };
    let Flags { daemon_flags, restore, reset } = cli::parse();
    let check = |settings: &_| match Config::read_strictly(settings)?.api {
        Some(api) => api.load_certificate().map(drop),
        None => Ok(()),
    };
    let paths = || daemon_flags.start_as_owner(Role::Master).map(|(_, paths)| paths);
    if let Some(backup) = restore {
        restore_backup(&paths()?, &backup)?;
    } else if let Some((name, file)) = RESETTABLE.iter().find(|it| Some(it.0) == reset.as_deref()) {
        let old_path = backup::reset(&paths()?.data, file)?;
        println!("The {name} database is now empty.");
        old_path.inspect(|old_path| println!("The old one is {}.", old_path.display()));
    } else if let Some((settings, reloads)) =
        daemon_flags.start(Role::Master, check, help_chapters)?
    {
        let config = Config::read(&settings)?;
        let threads =
            available_parallelism().map_or(2, |cores| cores.get().clamp(2, MAX_IO_THREADS));
        daemon::run(threads, crate::server::run(config, reloads, systemd))?;
    }
    Ok(ExitCode::SUCCESS)
}

fn restore_backup(paths: &Paths, backup: &Path) -> Result<()> {
    let restored = backup::restore(paths, backup);
    let restored = restored.with_context(|| format!("cannot restore {}", backup.display()))?;
    println!("The backup is restored. What it replaced is in {}.", restored.replaced.display());
    match restored.revoked {
        None => println!(
            "Keys may have been revoked since the backup. Start the master, and unless it has peers to \
             ask, run: brine-key --confirm-restore"
        ),
        Some(ids) => ids.iter().for_each(|id| {
            println!("The key of {} was revoked since, and stays revoked.", sanitize(id.as_str()));
        }),
    }
    Ok(())
}

fn help_chapters() -> Vec<Chapter> {
    let runners = RUNNERS.entries().map(|runner| (runner.name.to_owned(), runner.documentation()));
    vec![("Functions of `brine-run`", runners.collect())]
}
