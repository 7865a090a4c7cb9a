//! The `builtin` sources, which list what is on the minion's own host.
//!
//! A record has nothing that differs from one read to the next, such as a pid or a time, so an
//! unchanged host registers no change.

mod package_database;
mod packages;
mod ports;
mod services;
mod users;

use std::collections::BTreeMap;
use std::fmt;
use std::path::Path;
use std::process::Command;
use std::sync::{Arc, OnceLock};
use std::time::Duration;

use anyhow::{Context, Result, bail, ensure};
use brine_runtime::process::{Limits, StderrTail, describe_exit, run_blocking, which};
use brine_wire::types::packed;
use brine_wire::value::Value;
use serde::Deserialize;

use self::package_database::PackageDatabase;
use super::readers::error::{Location, ReadError};
use super::readers::file::Fingerprint;
use super::readers::records::Emit;

/// How often the sources that no file announces are read, unless `refresh_interval` is set.
const REFRESH_INTERVAL: Duration = Duration::from_secs(300);

const PROGRAM_TIMEOUT: Duration = Duration::from_secs(120);
const MAX_OUTPUT_BYTES: usize = 64 << 20;

/// Each record's grains, by id.
type Records = BTreeMap<String, Value>;

#[derive(Debug, Clone, Copy, PartialEq, Eq, Deserialize)]
#[serde(rename_all = "lowercase")]
pub(crate) enum Builtin {
    Packages,
    Services,
    Ports,
    Users,
}

#[derive(Debug, Clone)]
pub(crate) struct HostSource {
    builtin: Builtin,
    /// Found once, since that may run a program.
    database: Arc<OnceLock<PackageDatabase>>,
}

impl HostSource {
    pub(crate) fn new(builtin: Builtin) -> Self {
        Self { builtin, database: Arc::default() }
    }

    pub(crate) fn default_refresh_interval(&self) -> Option<Duration> {
        matches!(self.builtin, Builtin::Services | Builtin::Ports).then_some(REFRESH_INTERVAL)
    }

    pub(crate) fn read(&self, emit: &mut Emit<'_>) -> Result<(), ReadError> {
        let before = self.fingerprint();
        self.ensure_no_transaction()?;
        let records = match self.builtin {
            Builtin::Packages => self.database().and_then(|it| packages::list(it.manager)),
            Builtin::Services => services::list(),
            Builtin::Ports => ports::list(),
            Builtin::Users => users::list(),
        };
        self.ensure_no_transaction()?;
        if self.fingerprint() != before {
            return Err(ReadError::Changed);
        }
        let records = records.map_err(|error| ReadError::Message(format!("{error:#}")))?;
        (1..).zip(&records).try_for_each(|(number, (id, grains))| {
            emit(id, &packed::pack_value(grains), Location::record(number))
        })
    }

    /// The fingerprint of the files that the records come from, if there are such files.
    pub(crate) fn fingerprint(&self) -> Option<Fingerprint> {
        match self.builtin {
            Builtin::Packages => self.database().ok().map(PackageDatabase::fingerprint),
            Builtin::Users => Some(users::fingerprint()),
            Builtin::Services | Builtin::Ports => None,
        }
    }

    /// Whether a package manager is changing the packages that this source lists.
    pub(crate) fn is_in_transaction(&self) -> bool {
        self.builtin == Builtin::Packages
            && self.database().is_ok_and(PackageDatabase::is_in_transaction)
    }

    fn ensure_no_transaction(&self) -> Result<(), ReadError> {
        if self.is_in_transaction() { Err(ReadError::InTransaction) } else { Ok(()) }
    }

    fn database(&self) -> Result<&PackageDatabase> {
        if let Some(database) = self.database.get() {
            return Ok(database);
        }
        let found = PackageDatabase::find()?;
        Ok(self.database.get_or_init(|| found))
    }
}

impl fmt::Display for HostSource {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("builtin {:?}", self.builtin).to_lowercase())
    }
}

/// Runs a program in the C locale, and returns its output if it succeeds.
fn output(program: &str, arguments: &[&str]) -> Result<String> {
    output_if(program, arguments, |code, _| code == 0)
}

/// Like [`output`], where `is_success` judges the exit status and the standard error.
fn output_if(
    program: &str,
    arguments: &[&str],
    is_success: fn(i32, &str) -> bool,
) -> Result<String> {
    let path = which(Path::new(program)).with_context(|| format!("{program} is not installed"))?;
    let mut command = Command::new(path);
    command.args(arguments).env("LC_ALL", "C").env("SYSTEMD_COLORS", "0");
    let limits =
        Limits { timeout: Some(PROGRAM_TIMEOUT), max_bytes: MAX_OUTPUT_BYTES, ..Limits::default() };
    let output = run_blocking(command, String::new(), &limits)?;
    let Some(status) = output.status else {
        bail!("{program} was stopped after {} s", PROGRAM_TIMEOUT.as_secs())
    };
    let mut tail = StderrTail::default();
    tail.push(&output.stderr);
    ensure!(
        status.code().is_some_and(|it| is_success(it, &String::from_utf8_lossy(&output.stderr))),
        tail.append_to(format!("{program} failed: {}", describe_exit(status)))
    );
    Ok(String::from_utf8_lossy(&output.stdout).into_owned())
}
