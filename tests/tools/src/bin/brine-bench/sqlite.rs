//! Compares Brine with the same records in indexed SQLite tables, using the `sqlite3` program.

use std::path::{Path, PathBuf};
use std::process::{Command, Stdio};
use std::time::Duration;

use brine_harness::Outcome;
use brine_harness::standard_resource::Ids;
use serde_json::{Value, json};
use tempfile::TempDir;

use crate::Sizes;
use crate::inventory::Inventory;
use crate::measure::{Run, assert_same, repeat, run_with_timeout, timed, try_repeat};
use crate::report::Baseline::Sqlite;
use crate::report::{MB, MIB, Report, SECONDS, format_number};
use crate::targeting::Query;

const LIMIT: Duration = Duration::from_secs(180);

/// A rollback journal saves nothing for a new database, so each page is written only once.
const SETTINGS: [&str; 6] = [
    "PRAGMA page_size = 16384",
    "PRAGMA synchronous = FULL",
    "PRAGMA cache_size = -32768",
    "PRAGMA threads = 2",
    "BEGIN",
    "CREATE TEMP TABLE lines (line TEXT)",
];

/// With `WITHOUT ROWID` every index contains the id, so a query reads only its index.
const TABLE: &str = "
CREATE TABLE resources (
    id TEXT PRIMARY KEY, env TEXT, role TEXT, rack TEXT, serial TEXT, grains TEXT
) WITHOUT ROWID;
INSERT INTO resources
    SELECT line ->> 'id', line ->> 'env', line ->> 'role', line ->> 'rack', line ->> 'serial', line
    FROM lines;
CREATE INDEX by_env ON resources (env);
CREATE INDEX by_role ON resources (role);
CREATE INDEX by_rack ON resources (rack);
CREATE INDEX by_serial ON resources (serial);
COMMIT";

const TRIGRAMS: &str = "
CREATE VIRTUAL TABLE trigrams USING fts5(
    id UNINDEXED, serial, tokenize = 'trigram case_sensitive 1', detail = none, columnsize = 0
);
INSERT INTO trigrams SELECT id, serial FROM resources";

pub(crate) struct Database {
    path: PathBuf,
    _dir: TempDir,
}

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let Some(version) = version(report) else { return };
    let limit = LIMIT.as_secs();
    report.note(format!("This is SQLite {version}. A load is stopped after {limit} s."));
    for count in sizes.scale_steps() {
        compare(&Inventory::write(count, Ids::Sequential), sizes, report);
    }
}

/// Returns SQLite's version, or notes that it is not installed.
pub(crate) fn version(report: &mut Report) -> Option<String> {
    let Ok(version) = Command::new("sqlite3").arg("--version").output() else {
        report.note("SQLite is left out, because `sqlite3` is not installed.".into());
        return None;
    };
    Outcome::from(version).ok().stdout.split(' ').next().map(str::to_owned)
}

fn compare(inventory: &Inventory, sizes: &Sizes, report: &mut Report) {
    let runs = if inventory.count == sizes.huge { 1 } else { sizes.slow_runs };
    let (mut registered, mut loaded) = (None, None);
    let brine = repeat(runs, || {
        registered = None;
        let run = registered.insert(inventory.register::<1>());
        [run.seconds, run.total_rss(), run.disk()]
    });
    let sqlite = try_repeat(runs, || {
        loaded = None;
        let (database, run) = Database::load(inventory)?;
        let bytes = loaded.insert(database).path.metadata().expect("it is there").len();
        Some([run.seconds, run.rss, bytes as f64])
    });
    let add =
        if inventory.count == sizes.large { Report::compare_and_chart } else { Report::compare };
    let count = format_number(inventory.count);
    add(report, Sqlite, &format!("Register {count}"), SECONDS, &brine[0], &sqlite[0]);
    let (Some(registered), Some(database)) = (registered, loaded) else { return };
    add(report, Sqlite, &format!("Peak memory to register {count}"), MIB, &brine[1], &sqlite[1]);
    add(report, Sqlite, &format!("Disk for {count}"), MB, &brine[2], &sqlite[2]);

    for query in Query::all(inventory.count, inventory.ids) {
        let brine = query.time(&registered.masters[0], sizes);
        let seconds = database.time("resources", &query, sizes);
        add(report, Sqlite, &query.label(inventory.count), SECONDS, &brine, &seconds);
        if query.target.contains(":*") && inventory.count == sizes.large {
            let (indexing, _) = timed(|| database.execute(TRIGRAMS));
            let seconds = database.time("trigrams", &query, sizes);
            add(report, Sqlite, "… with a trigram index in SQLite", SECONDS, &brine, &seconds);
            let indexing = format_number(indexing);
            report.note(format!("The trigram index on {count} took {indexing} s beyond the load."));
        }
    }
}

impl Database {
    /// Returns `None` on timeout.
    pub(crate) fn load(inventory: &Inventory) -> Option<(Self, Run)> {
        let dir = TempDir::new().expect("a temporary directory is created");
        let database = Self { path: dir.path().join("resources.db"), _dir: dir };
        let import = format!(".import --schema temp {} lines", json!(inventory.path()));
        let mut command = sqlite3(&database.path);
        // In this mode a line is one field, and its quotes are left alone.
        command.args(SETTINGS).args([".mode ascii", r".separator \037 \n", &import, TABLE]);
        let run = run_with_timeout(command, LIMIT)?;
        run.outcome.clone().ok();

        let count = database.execute("SELECT count(*) FROM resources");
        assert_eq!(count.trim(), inventory.count.to_string());
        let (id, grains) = inventory.last();
        let renamed = "json_set(json_remove(grains, '$.id'), '$.resource_id', id)";
        let found = database.execute(&format!("SELECT {renamed} FROM resources WHERE id = '{id}'"));
        assert_eq!(found.parse::<Value>().ok(), Some(grains));
        Some((database, run))
    }

    fn time(&self, table: &str, query: &Query, sizes: &Sizes) -> Vec<f64> {
        let term = query.target.strip_prefix("G@").and_then(|term| term.split_once(':'));
        let (column, pattern) = term.unwrap_or(("id", &query.target));
        let operator = if pattern.contains('*') { "GLOB" } else { "=" };
        let sql = format!("SELECT id FROM {table} WHERE {column} {operator} '{pattern}'");
        let [seconds] = repeat(query.runs(sizes), || {
            let (seconds, printed) = timed(|| self.execute(&sql));
            assert_same(&sql, printed.lines().collect(), &query.expected);
            [seconds]
        });
        seconds
    }

    /// Returns a query's rows as CSV.
    pub(crate) fn csv(&self, sql: &str) -> String {
        Outcome::of(sqlite3(&self.path).args([".mode csv", sql])).ok().stdout
    }

    pub(crate) fn execute(&self, sql: &str) -> String {
        Outcome::of(sqlite3(&self.path).arg(sql)).ok().stdout
    }
}

fn sqlite3(database: &Path) -> Command {
    let mut command = Command::new("sqlite3");
    command.args(["-batch", "-bail", "-init", "/dev/null"]).arg(database).stdin(Stdio::null());
    command
}
