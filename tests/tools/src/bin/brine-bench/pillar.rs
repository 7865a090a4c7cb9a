//! Benchmarks a pillar refresh on all minions at once.

use brine_harness::{Fleet, Master, Minion, Repository};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{cpu_seconds, repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{Baseline, Report, SECONDS, format_number};
use crate::salt::Salt;

const FILES: usize = 20;

const UNMASK: &str = "unmask=True";

const ALL_MINIONS: [&str; 3] = ["-t", "120", "*"];

/// Without `wait`, Salt returns before it has the new pillar.
const REFRESH: [&str; 2] = ["saltutil.refresh_pillar", "wait=True"];

/// A master whose pillar is in git, and its minions.
struct Fixture {
    minions: Vec<Minion>,
    master: Master,
    repository: Repository,
    version: usize,
}

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let (fleet, count) = (Fleet::new(), sizes.minions / 10);
    let mut fixture = Fixture::new(&fleet, count);
    let [seconds, cost] = repeat(sizes.slow_runs, || fixture.refresh());
    drop(fixture);
    let what = format!(
        "{} real minions refresh a {FILES}-file pillar from a new commit",
        format_number(count)
    );
    report.row(&what, &seconds, SECONDS, AtMost(2.0));
    report.row("… the master's CPU time for that", &cost, SECONDS, Unset);
    compare_with_salt(sizes, report);
}

/// Salt reads the repository's working tree as a plain directory, so it does no git work.
fn compare_with_salt(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let mut fixture = Fixture::new(&fleet, sizes.salt_minions);
    let ids = Vec::from_iter(fixture.minions.iter().map(|minion| minion.id()));
    let roots = json!({"pillar_roots": {"base": [fixture.repository.path()]}});
    let Some(salt) = Salt::start(&fleet, roots, &ids) else { return };
    assert_eq!(salt.run(&["manage.up"]), fixture.master.answer(&["manage.up"]));
    let keys = Vec::from_iter((0..FILES).map(|n| format!("app{n}")));
    let keys = keys.iter().map(String::as_str);
    let read_cached =
        Vec::from_iter(ALL_MINIONS.into_iter().chain(["pillar.item"]).chain(keys).chain([UNMASK]));
    let [brine, seconds] = repeat(sizes.slow_runs, || {
        let [brine, _] = fixture.refresh();
        let (seconds, _) = timed(|| salt.job(&[&ALL_MINIONS[..], &REFRESH].concat()));
        assert_eq!(salt.job(&read_cached), fixture.master.job(&read_cached));
        [brine, seconds]
    });
    let (first, read_fresh) = (&fixture.minions[0], ["pillar.items", UNMASK]);
    assert_eq!(salt.call(first.id(), &read_fresh), first.answer(&read_fresh));
    let what = format!("{} minions refresh a {FILES}-file pillar", sizes.salt_minions);
    report.compare_and_chart(Baseline::Salt, &what, SECONDS, &brine, &seconds);
}

impl Fixture {
    fn new(fleet: &Fleet, count: u32) -> Self {
        let repository = Repository::new(fleet, "pillar");
        repository.commit(&files(0));
        let remotes = json!([{"git": [format!("main {}", repository.url())]}]);
        let master = fleet.master(
            "m1",
            json!({"ext_pillar": remotes, "git_pillar_base": "main", "pillar_roots": {}}),
        );
        let mut minions = Vec::from_iter(
            (0..count).map(|n| fleet.prepare_minion(&format!("web{n}"), &[&master], json!({}))),
        );
        minions.iter_mut().for_each(|minion| minion.start());
        master.wait_for_answer(&["manage.up"], |up| {
            up.as_array().is_some_and(|up| up.len() == minions.len())
        });
        Self { minions, master, repository, version: 0 }
    }

    /// Publishes a new commit and refreshes. Returns the elapsed seconds and the master's CPU time.
    fn refresh(&mut self) -> [f64; 2] {
        self.version += 1;
        let Self { minions, master, repository, version } = &*self;
        repository.commit(&files(*version));
        master.answer(&["git_pillar.update"]);
        let before = cpu_seconds(master);
        let (seconds, _) = timed(|| master.job(&[&ALL_MINIONS[..], &REFRESH].concat()));
        let cost = cpu_seconds(master) - before;
        let read = master.job(&[&ALL_MINIONS[..], &["pillar.get", "app0:owner", UNMASK]].concat());
        let expected =
            minions.iter().map(|it| (it.id().to_owned(), json!(format!("{} {version}", it.id()))));
        assert_eq!(read, Value::Object(expected.collect()));
        [seconds, cost]
    }
}

/// Each file has twelve values. One in four is a template with a loop and the minion's grains.
fn files(version: usize) -> Vec<(String, String)> {
    let plain = String::from_iter((0..10).map(|n| format!("  key{n}: value {n}\n")));
    let looped = "{% for n in range(10) %}\n  key{{ n }}: {{ grains.os }} {{ n }}\n{% endfor %}\n";
    let files = (0..FILES).map(|n| {
        let (owner, rest) = if n % 4 == 0 { ("{{ grains.id }}", looped) } else { ("all", &*plain) };
        (
            format!("app{n}.sls"),
            format!("app{n}:\n  owner: {owner} {version}\n  port: 80{n}\n{rest}"),
        )
    });
    let names = Vec::from_iter((0..FILES).map(|n| format!("app{n}")));
    files.chain([("top.sls".into(), json!({"base": {"*": names}}).to_string())]).collect()
}
