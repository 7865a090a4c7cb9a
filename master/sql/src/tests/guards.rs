//! A query only reads, and stops at its limits.

use std::sync::Arc;
use std::sync::atomic::{AtomicBool, Ordering};
use std::time::Duration;

use brine_wire::value::{Value, json};

use super::{Inventory, fleet};
use crate::{Error, Limits, Sink};

const ENDLESS: &str = "WITH n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n)";

fn numbers(count: u32) -> String {
    format!("WITH n(x) AS (SELECT 1 UNION ALL SELECT x + 1 FROM n WHERE x < {count})")
}

#[test]
fn only_one_select_of_the_inventory_runs() {
    let read_only = "must be a SELECT";
    let doubling = (0..40).fold("mem".to_owned(), |inner, _| format!("nullif({inner}, 1)"));
    fleet().check_refused(&[
        ("DELETE FROM vm", read_only),
        ("WITH x AS (SELECT 1) INSERT INTO vm SELECT 1", read_only),
        ("ATTACH 'other.db' AS other", read_only),
        ("VACUUM INTO 'copy.db'", read_only),
        ("PRAGMA temp_store = FILE", read_only),
        ("SELECT 1; DROP TABLE vm", "one statement"),
        ("SELECT load_extension('x')", "no such function"),
        ("SELECT brine_text()", "no such function"),
        ("SELECT * FROM sqlite_master", "no such table"),
        ("SELECT * FROM pragma_database_list()", "no such table"),
        ("SELECT * FROM t0", "no such table"),
        ("SELECT ?", "no parameters"),
        ("SELECT zeroblob(1e9)", "limit of 16 MiB"),
        (&format!("SELECT {}1{}", "(".repeat(100_000), ")".repeat(100_000)), "nests more than"),
        (&format!("SELECT 1{}", "+1".repeat(100_000)), "nests more than"),
        (&format!("SELECT {doubling} FROM vm"), "too complex"),
        (&" ".repeat(2 << 20), "limit of 1 MiB"),
    ]);
    fleet().check(&[(&format!("SELECT 1{}", "+1".repeat(800)), "801")]);
}

#[test]
fn a_query_stops_at_its_own_limits() {
    let fleet = fleet();
    let brief = Limits { time: Duration::from_millis(20), ..Limits::default() };
    let error = fleet.run(&format!("{ENDLESS} SELECT count(*) FROM n"), brief).unwrap_err();
    assert_eq!(error.to_string(), "the query exceeded its time limit of 0.02 s");

    let small = Limits { memory: 2 << 20, ..Limits::default() };
    let sort =
        |rows| format!("{} SELECT printf('%1000d', x) FROM n ORDER BY x DESC", numbers(rows));
    let tables = fleet.tables();
    let run = |rows, limits| {
        crate::query(&tables, &sort(rows), &limits, &Arc::default(), &mut OnRow(|| Ok(())))
    };
    // While one query holds 10 MB, another has all of its own allowance, and no more.
    let mut is_first = true;
    let mut meanwhile = OnRow(|| {
        if std::mem::take(&mut is_first) {
            let outcomes =
                std::thread::scope(|it| it.spawn(|| [run(500, small), run(5000, small)]).join());
            let [fits, exceeds] = outcomes.unwrap();
            fits.unwrap();
            assert_eq!(
                exceeds.unwrap_err().to_string(),
                "the query exceeded its memory limit of 2 MiB"
            );
        }
        Ok(())
    });
    let holder = format!("{} SELECT 1 FROM n ORDER BY -x, randomblob(100000)", numbers(100));
    crate::query(&tables, &holder, &Limits::default(), &Arc::default(), &mut meanwhile).unwrap();
    assert!(!is_first);
}

#[test]
fn groups_count_as_memory() {
    let rows = Value::from_iter(
        (0..100).map(|n| (format!("v{n}"), json!({"note": format!("{n:020000}")}))),
    );
    let inventory = Inventory::default().with("m", "vm", rows);
    let sql = "SELECT count(*) FROM vm GROUP BY note LIMIT 1";
    inventory.check(&[(sql, "1")]);
    let small = Limits { memory: 1 << 20, ..Limits::default() };
    assert!(matches!(inventory.run(sql, small), Err(Error::Memory(_))));
}

#[test]
fn cancelling_or_a_failed_sink_stops_a_query() {
    let (tables, limits, cancel) =
        (fleet().tables(), Limits::default(), Arc::new(AtomicBool::new(false)));
    // It never has a second row.
    let sql = format!("{ENDLESS} SELECT x FROM n WHERE x = 1");
    let outcome =
        crate::query(&tables, &sql, &limits, &cancel, &mut OnRow(|| anyhow::bail!("closed")));
    assert!(matches!(outcome, Err(Error::Other(_))));
    let mut sink = OnRow(|| {
        cancel.store(true, Ordering::Relaxed);
        Ok(())
    });
    assert!(matches!(
        crate::query(&tables, &sql, &limits, &cancel, &mut sink),
        Err(Error::Cancelled)
    ));
}

struct OnRow<F>(F);

impl<F: FnMut() -> anyhow::Result<()>> Sink for OnRow<F> {
    fn columns(&mut self, _: &[String]) -> anyhow::Result<()> {
        Ok(())
    }

    fn row(&mut self, _: Vec<Value>) -> anyhow::Result<()> {
        self.0()
    }
}
