//! Runs statements in DuckDB, through its Python package.

use std::path::{Path, PathBuf};
use std::process::Command;

use brine_harness::Outcome;
use tempfile::TempDir;

/// Names a Python that has the package.
pub(crate) const VARIABLE: &str = "BRINE_BENCH_DUCKDB";

/// Runs the statement in a database, and prints its seconds and DuckDB's version.
const SCRIPT: &str = "
import sys, time, duckdb
began = time.perf_counter()
with duckdb.connect(sys.argv[1], config={'autoinstall_known_extensions': False}) as database:
    database.execute(sys.argv[2])
    print(time.perf_counter() - began, duckdb.__version__)
";

pub(crate) struct DuckDb {
    python: PathBuf,
    dir: TempDir,
    pub(crate) version: String,
}

impl DuckDb {
    /// Loads a file of standard resources as the table `vm`. Returns `None` if [`VARIABLE`] is unset.
    pub(crate) fn load(file: &Path) -> Option<Self> {
        let python = std::env::var_os(VARIABLE)?.into();
        let dir = TempDir::new().expect("a temporary directory is created");
        let mut database = Self { python, dir, version: String::new() };
        let load = format!("CREATE TABLE vm AS FROM read_ndjson({})", literal(file));
        database.version = database.execute(&load).1;
        Some(database)
    }

    /// Returns the seconds to open the database and write the rows as CSV, and those rows.
    pub(crate) fn query(&self, sql: &str) -> (f64, String) {
        let rows = self.dir.path().join("rows.csv");
        let (seconds, _) =
            self.execute(&format!("COPY ({sql}) TO {} (HEADER false)", literal(&rows)));
        (seconds, std::fs::read_to_string(rows).expect("the rows are written"))
    }

    fn execute(&self, sql: &str) -> (f64, String) {
        let mut command = Command::new(&self.python);
        command.args(["-c", SCRIPT]).arg(self.dir.path().join("resources.duckdb")).arg(sql);
        let printed = Outcome::of(&mut command).ok().stdout;
        let last = printed.lines().last().and_then(|line| line.split_once(' '));
        let (seconds, version) = last.expect("it prints two words");
        (seconds.parse().expect("a number"), version.into())
    }
}

fn literal(path: &Path) -> String {
    format!("'{}'", path.display().to_string().replace('\'', "''"))
}
