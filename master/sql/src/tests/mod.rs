//! Queries on a real index.

mod fuzz;
mod guards;
mod meaning;
mod model;
mod names;
mod versions;

use std::sync::Arc;

use brine_index::fixture::{Fixture, Records, scope};
use brine_wire::value::{Value, json};

use crate::{Error, Limits, Sink, Tables};

#[derive(Debug, Default, PartialEq)]
struct Answer {
    columns: Vec<String>,
    rows: Vec<Vec<Value>>,
    warnings: Vec<String>,
}

impl Sink for Answer {
    fn columns(&mut self, names: &[String]) -> anyhow::Result<()> {
        self.columns = names.into();
        Ok(())
    }

    fn row(&mut self, row: Vec<Value>) -> anyhow::Result<()> {
        self.rows.push(row);
        Ok(())
    }
}

#[derive(Default)]
struct Inventory(Fixture);

impl Inventory {
    /// `records` maps ids to grains.
    fn with(mut self, minion: &str, rtype: &str, records: Value) -> Self {
        let records = records.as_object().unwrap().iter();
        let records: Records = records.map(|(id, it)| (id.as_str().into(), it.clone())).collect();
        self.0.register(&scope(minion, rtype), records);
        self
    }

    fn tables(&self) -> Tables {
        Tables::new(self.0.snapshot())
    }

    fn run(&self, sql: &str, limits: Limits) -> Result<Answer, Error> {
        let mut answer = Answer::default();
        answer.warnings = crate::query(&self.tables(), sql, &limits, &Arc::default(), &mut answer)?;
        Ok(answer)
    }

    #[track_caller]
    fn answer(&self, sql: &str) -> Answer {
        self.run(sql, Limits::default()).unwrap_or_else(|error| panic!("{sql}: {error:?}"))
    }

    /// Each case is a statement, and its rows with `|` between cells and a space between rows.
    #[track_caller]
    fn check(&self, cases: &[(&str, &str)]) {
        let cell = |value: &Value| value.as_str().map_or_else(|| value.to_string(), String::from);
        let wrong = cases.iter().filter_map(|(sql, expected)| {
            let found = self.run(sql, Limits::default()).map(|answer| {
                let rows =
                    answer.rows.iter().map(|row| Vec::from_iter(row.iter().map(cell)).join("|"));
                Vec::from_iter(rows).join(" ")
            });
            let found = found.unwrap_or_else(|error| format!("{error:?}"));
            (found != *expected)
                .then(|| format!("{sql}\n  gave     {found}\n  expected {expected}\n"))
        });
        let wrong = String::from_iter(wrong);
        assert!(wrong.is_empty(), "{wrong}");
    }

    /// Each case is a statement that is at fault, and a part of its error.
    #[track_caller]
    fn check_refused(&self, cases: &[(&str, &str)]) {
        let wrong = cases.iter().filter_map(|(sql, part)| match self.run(sql, Limits::default()) {
            Err(Error::Query(message)) if message.contains(part) => None,
            other => Some(format!("{sql:.200}\n  gave     {other:.300?}\n  expected {part}\n")),
        });
        let wrong = String::from_iter(wrong);
        assert!(wrong.is_empty(), "{wrong}");
    }
}

/// `a` to `f` are as a CSV file gives them, and `g` and `h` as JSON does.
fn fleet() -> Inventory {
    let row = |mem: &str, rack: &str, zip: &str, fw: &str, team: &str, on: &str| json!({"mem": mem, "rack": rack, "zip": zip, "fw": fw, "team": team, "on_call": on});
    let tags = |env: &str| json!([{"Key": "owner", "Value": "ann"}, {"Key": "env", "Value": env}]);
    let package = |name: &str, version: &str| json!({"name": name, "version": version});
    Inventory::default()
        .with(
            "m1",
            "vm",
            json!({
                "a": row("8", "16", "01234", "1.10", "web", "true"),
                "b": row("128", "016", "1234", "1.1", "web", "FALSE"),
                "c": row("n/a", "2", "99999", "1.9", "db", ""),
                "d": row("16 GB", "2", "", "1.10", "db", "true"),
                "e": row("1,5", "x", "", "", "Web", ""),
                "f": row("", "x", "", "", "db", ""),
            }),
        )
        .with(
            "m2",
            "vm",
            json!({
                "g": {"mem": 32, "rack": 16, "team": "db", "spot": true, "Tags": tags("prod"),
                      "roles": ["web", "db"], "owner": {"team": "ops"}, "created": "2025-03-01"},
                "h": {"mem": 16.5, "rack": 3, "spot": false, "Tags": tags("test"), "roles": "web",
                      "created": "2023-01-01"},
            }),
        )
        .with("m1", "minion", json!({"m1": {"site": "oslo", "rack": 2}}))
        .with("m2", "minion", json!({"m2": {"site": "rome", "rack": "16"}}))
        .with(
            "m1",
            "package",
            json!({"m1/openssl": package("openssl", "3.0.9-1"), "m1/zsh": package("zsh", "5.9")}),
        )
        .with(
            "m2",
            "package",
            json!({"m2/openssl": package("openssl", "3.0.14-1"), "m2/zsh": package("zsh", "5.10")}),
        )
}

#[test]
fn the_manuals_examples_find_rows() {
    let (fleet, page) = (fleet(), include_str!("../../../../docs/guide/sql.md"));
    let blocks = page.split("```sql\n").skip(1).map(|rest| rest.split_once("```").unwrap().0);
    let examples =
        Vec::from_iter(blocks.flat_map(|it| it.split(";\n")).filter(|it| !it.is_empty()));
    assert!(examples.len() > 5);
    for sql in examples {
        assert!(!fleet.answer(sql).rows.is_empty(), "{sql}");
    }
}
