//! Benchmarks counts, lists, SQL, jobs on scattered resources and the change feed, timing whole
//! commands beside SQLite and DuckDB.

use std::collections::BTreeMap;

use brine_harness::Master;
use brine_harness::standard_resource::{self, Ids, Resource};
use serde_json::{Value, json};

use crate::duckdb::{self, DuckDb};
use crate::inventory::Inventory;
use crate::measure::{LineReader, assert_same, repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{Baseline, MB, MS, Report, SECONDS, format_number, median};
use crate::sqlite::{self, Database};
use crate::{Sizes, jobs};

/// One in a thousand resources is in this rack, as the statements below also say.
const RACK: &str = "r042";

/// A narrow table, which SQLite scans faster than the one that has all grains.
const SQLITE_TABLE: &str = "
CREATE TABLE vm AS SELECT id, env, role, rack, serial FROM resources;
CREATE INDEX vm_by_rack ON vm (rack)";

/// A command of `brine-run`, and the statement with which a database gives the same rows.
struct Question {
    name: String,
    command: Vec<&'static str>,
    sql: &'static str,
    /// `None` if it should be no slower than SQLite.
    target_ms: Option<f64>,
    /// The rows as CSV, sorted.
    expected: Vec<String>,
}

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    // With fewer resources, the rack may have none.
    let inventory = Inventory::write(sizes.large.max(10_000), Ids::Sequential);
    let sqlite = sqlite::version(report).and_then(|_| Database::load(&inventory));
    let sqlite = sqlite.map(|(database, _)| database).inspect(|it| drop(it.execute(SQLITE_TABLE)));
    let duckdb = DuckDb::load(inventory.path());
    report.note(match &duckdb {
        Some(DuckDb { version, .. }) => format!(
            "DuckDB {version} is timed inside Python, from opening its file to writing the last row."
        ),
        None => format!("DuckDB is left out, because `{}` is not set.", duckdb::VARIABLE),
    });

    let run = inventory.register::<1>();
    let [master] = &run.masters;
    let what = format!("Register {}", format_number(inventory.count));
    report.row(&what, &[run.seconds], SECONDS, AtMost(5.0));
    report.row("… the master's disk", &[run.disk()], MB, AtMost(150.0));

    for question in Question::all(&inventory) {
        let brine = question.time(sizes, || question.ask(master));
        let sqlite =
            sqlite.as_ref().map(|it| question.time(sizes, || timed(|| it.csv(question.sql))));
        let duckdb = duckdb.as_ref().map(|it| question.time(sizes, || it.query(question.sql)));
        let target = question.target_ms.or(sqlite.as_ref().map(|seconds| median(seconds) * 1e3));
        report.row(&question.name, &brine, MS, target.map_or(Unset, AtMost));
        for (baseline, seconds) in [(Baseline::Sqlite, sqlite), (Baseline::DuckDb, duckdb)] {
            if let Some(seconds) = seconds {
                report.compare(baseline, &question.name, SECONDS, &brine, &seconds);
            }
        }
    }

    let ids = Vec::from_iter(inventory.resources().filter(|it| it.rack == RACK).map(|it| it.id));
    let target = format!("G@rack:{RACK}");
    let [seconds, _] = repeat(sizes.quick_runs, || jobs::ping(master, &target, &ids));
    let what = format!("`test.ping` on {} scattered resources", format_number(ids.len() as f64));
    report.row(&what, &seconds, MS, AtMost(40.0));

    measure_feed(&inventory, master, sizes, report);
}

/// Times a change of one record from the file's rename to its row in `resource.changes`, and
/// subtracts the time to read the file when nothing has changed.
fn measure_feed(inventory: &Inventory, master: &Master, sizes: &Sizes, report: &mut Report) {
    let mut command = master.command("brine-run");
    command.args(["resource.changes", "type=vm", "since=0", "follow=True", "format=jsonl"]);
    let feed = LineReader::spawn(command);
    (0..inventory.count).for_each(|_| assert!(feed.next_line().contains(r#""added""#)));

    let middle = inventory.resources().nth(inventory.count as usize / 2).expect("it is not empty");
    let (draft, mut serial) = (inventory.path().with_extension("draft"), middle.serial);
    let [reading, whole, beyond] = repeat(sizes.slow_runs, || {
        let before = serial.clone();
        serial.push('0');
        let changed = inventory.resources().map(|mut one| {
            if one.id == middle.id {
                one.serial.clone_from(&serial);
            }
            one
        });
        standard_resource::write(&draft, changed).expect("the inventory is written");
        let (reading, _) = timed(|| master.answer(&["resource.refresh", "minion=edge", "type=vm"]));
        let (whole, line) = timed(|| {
            std::fs::rename(&draft, inventory.path()).expect("the file is renamed");
            feed.next_line()
        });
        let row: Value = line.parse().expect("a row is JSON");
        let found = [&row["id"], &row["change"], &row["before"]["serial"], &row["after"]["serial"]];
        assert_eq!(json!(found), json!([middle.id, "changed", before, serial]));
        [reading, whole, (whole - reading).max(0.0)]
    });
    report.row("One changed record, from the file's rename to the feed", &whole, MS, Unset);
    report.row("… the reading: a refresh that finds no change", &reading, MS, Unset);
    report.row("… the rest", &beyond, MS, AtMost(50.0));
}

impl Question {
    /// Computes the expected rows directly from the resources.
    fn all(inventory: &Inventory) -> [Self; 5] {
        let by_role = |keep: fn(&Resource) -> bool| {
            let mut counts = BTreeMap::<_, u32>::new();
            inventory
                .resources()
                .filter(keep)
                .for_each(|it| *counts.entry(it.role()).or_default() += 1);
            Vec::from_iter(counts.iter().map(|(role, count)| format!("{role},{count}")))
        };
        let rows = |keep: fn(&Resource) -> bool, scope: &str| {
            let kept = inventory.resources().filter(keep);
            Vec::from_iter(kept.map(|it| format!("{},{scope}{},{}", it.id, it.env, it.serial)))
        };
        let scattered = rows(|it| it.rack == RACK, "");
        let count = format_number(scattered.len() as f64);
        let query = |name, sql, target_ms, expected| Self {
            name,
            command: vec!["resource.query", sql, "format=csv"],
            sql,
            target_ms,
            expected,
        };
        [
            Self {
                name: "`resource.count by=role`".into(),
                command: vec!["--out=json", "resource.count", "by=role"],
                sql: "SELECT role, count(*) FROM vm GROUP BY role",
                target_ms: Some(20.0),
                expected: by_role(|_| true),
            },
            Self {
                name: format!("List {count} scattered rows, two fields"),
                command: vec![
                    "resource.list",
                    "tgt=G@rack:r042",
                    "fields=env,serial",
                    "format=csv",
                ],
                sql: "SELECT id, 'vm', 'edge', env, serial FROM vm WHERE rack = 'r042'",
                target_ms: Some(20.0),
                expected: rows(|it| it.rack == RACK, "vm,edge,"),
            },
            query(
                format!("Query {count} scattered rows, two fields"),
                "SELECT id, env, serial FROM vm WHERE rack = 'r042'",
                Some(20.0),
                scattered,
            ),
            Self {
                name: "List all, two fields".into(),
                command: vec!["resource.list", "fields=env,serial", "format=csv"],
                sql: "SELECT id, 'vm', 'edge', env, serial FROM vm",
                target_ms: Some(700.0),
                expected: rows(|_| true, "vm,edge,"),
            },
            query(
                "A query that filters and groups all rows".into(),
                "SELECT role, count(*) FROM vm WHERE env = 'prod' GROUP BY role",
                None,
                by_role(|it| it.env == "prod"),
            ),
        ]
    }

    /// Returns the command's seconds, and its rows as CSV without a header.
    fn ask(&self, master: &Master) -> (f64, String) {
        let (seconds, outcome) = timed(|| master.run(&self.command));
        let printed = outcome.ok().stdout;
        if self.command.contains(&"format=csv") {
            return (seconds, printed.split_once('\n').expect("it has a header").1.into());
        }
        let counts: BTreeMap<String, u64> = serde_json::from_str(&printed).expect("it is JSON");
        (seconds, counts.iter().map(|(value, count)| format!("{value},{count}\n")).collect())
    }

    /// Repeats `ask`, which returns its seconds and its rows, and checks each answer.
    fn time(&self, sizes: &Sizes, ask: impl Fn() -> (f64, String)) -> Vec<f64> {
        let is_slow = self.expected.len() >= sizes.large as usize;
        let [seconds] = repeat(if is_slow { sizes.slow_runs } else { sizes.quick_runs }, || {
            let (seconds, rows) = ask();
            assert_same(self.sql, rows.lines().collect(), &self.expected);
            [seconds]
        });
        seconds
    }
}
