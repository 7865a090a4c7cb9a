//! A fleet that refreshes its pillar at once.

use brine_tests::harness::{Fleet, Repository};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{cpu, repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{Report, SECONDS, figure};

const FILES: usize = 20;

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let repository = Repository::new(&fleet, "pillar");
    repository.commit(&files(0));
    let remotes = json!([{"git": [format!("main {}", repository.url())]}]);
    let master = fleet.master(
        "m1",
        json!({"ext_pillar": remotes, "git_pillar_base": "main", "pillar_roots": {}}),
    );
    let count = sizes.minions as usize / 10;
    let mut minions = Vec::from_iter(
        (0..count).map(|n| fleet.prepare_minion(&format!("web{n}"), &[&master], json!({}))),
    );
    minions.iter_mut().for_each(|minion| minion.start());
    master.wait_for_answer(&["manage.up"], |up| up.as_array().is_some_and(|up| up.len() == count));

    let edition = std::cell::Cell::new(0);
    let [seconds, cost] = repeat(sizes.slow_runs, || {
        edition.set(edition.get() + 1);
        repository.commit(&files(edition.get()));
        master.answer(&["git_pillar.update"]);
        let before = cpu(&master);
        let (seconds, _) = timed(|| master.job(&["-t", "60", "*", "saltutil.refresh_pillar"]));
        let cost = cpu(&master) - before;
        let read = master.job(&["-t", "60", "*", "pillar.get", "app0:owner", "unmask=True"]);
        let own = minions
            .iter()
            .map(|it| (it.id().to_owned(), json!(format!("{} {}", it.id(), edition.get()))));
        assert_eq!(read, Value::Object(own.collect()));
        [seconds, cost]
    });
    let what = format!(
        "{} real minions refresh a {FILES}-file pillar from a new commit",
        figure(count as u32)
    );
    report.row(&what, &seconds, SECONDS, AtMost(2.0));
    report.row("… the master's CPU time for that", &cost, SECONDS, Unset);
}

/// Each file has twelve values. One in four is a template with a loop and the minion's grains.
fn files(edition: usize) -> Vec<(String, String)> {
    let plain = String::from_iter((0..10).map(|n| format!("  key{n}: value {n}\n")));
    let looped = "{% for n in range(10) %}\n  key{{ n }}: {{ grains.os }} {{ n }}\n{% endfor %}\n";
    let files = (0..FILES).map(|n| {
        let (owner, rest) = if n % 4 == 0 { ("{{ grains.id }}", looped) } else { ("all", &*plain) };
        (
            format!("app{n}.sls"),
            format!("app{n}:\n  owner: {owner} {edition}\n  port: 80{n}\n{rest}"),
        )
    });
    let names = Vec::from_iter((0..FILES).map(|n| format!("app{n}")));
    files.chain([("top.sls".into(), json!({"base": {"*": names}}).to_string())]).collect()
}
