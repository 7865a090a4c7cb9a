//! A fleet that refreshes its pillar at once.

use brine_tests::harness::{Fleet, Master, Minion, Repository};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{cpu, repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{Report, Rival, SECONDS, figure};
use crate::salt::Salt;

const FILES: usize = 20;

const UNMASK: &str = "unmask=True";

const EVERYONE: [&str; 3] = ["-t", "120", "*"];

/// Without `wait`, Salt answers before it has the pillar.
const REFRESH: [&str; 2] = ["saltutil.refresh_pillar", "wait=True"];

/// A master whose pillar is in git, and its minions.
struct Stage {
    minions: Vec<Minion>,
    master: Master,
    repository: Repository,
    edition: usize,
}

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let (fleet, count) = (Fleet::new(), sizes.minions / 10);
    let mut stage = Stage::new(&fleet, count);
    let [seconds, cost] = repeat(sizes.slow_runs, || stage.refresh());
    drop(stage);
    let what =
        format!("{} real minions refresh a {FILES}-file pillar from a new commit", figure(count));
    report.row(&what, &seconds, SECONDS, AtMost(2.0));
    report.row("… the master's CPU time for that", &cost, SECONDS, Unset);
    beside_salt(sizes, report);
}

/// Salt reads the repository's working tree as a plain folder, which spares it all work on git.
fn beside_salt(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let mut stage = Stage::new(&fleet, sizes.salt_minions);
    let ids = Vec::from_iter(stage.minions.iter().map(|minion| minion.id()));
    let roots = json!({"pillar_roots": {"base": [stage.repository.path()]}});
    let Some(salt) = Salt::start(&fleet, roots, &ids) else { return };
    assert_eq!(salt.run(&["manage.up"]), stage.master.answer(&["manage.up"]));
    let keys = Vec::from_iter((0..FILES).map(|n| format!("app{n}")));
    let keys = keys.iter().map(String::as_str);
    let read_kept =
        Vec::from_iter(EVERYONE.into_iter().chain(["pillar.item"]).chain(keys).chain([UNMASK]));
    let [brine, seconds] = repeat(sizes.slow_runs, || {
        let [brine, _] = stage.refresh();
        let (seconds, _) = timed(|| salt.job(&[&EVERYONE[..], &REFRESH].concat()));
        assert_eq!(salt.job(&read_kept), stage.master.job(&read_kept));
        [brine, seconds]
    });
    let (first, read_fresh) = (&stage.minions[0], ["pillar.items", UNMASK]);
    assert_eq!(salt.call(first.id(), &read_fresh), first.answer(&read_fresh));
    let what = format!("{} minions refresh a {FILES}-file pillar", sizes.salt_minions);
    report.headline(Rival::Salt, &what, SECONDS, &brine, &seconds);
}

impl Stage {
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
        Self { minions, master, repository, edition: 0 }
    }

    /// Publishes a new commit. Gives the seconds of the refresh, and the master's CPU time in it.
    fn refresh(&mut self) -> [f64; 2] {
        self.edition += 1;
        let Self { minions, master, repository, edition } = &*self;
        repository.commit(&files(*edition));
        master.answer(&["git_pillar.update"]);
        let before = cpu(master);
        let (seconds, _) = timed(|| master.job(&[&EVERYONE[..], &REFRESH].concat()));
        let cost = cpu(master) - before;
        let read = master.job(&[&EVERYONE[..], &["pillar.get", "app0:owner", UNMASK]].concat());
        let own =
            minions.iter().map(|it| (it.id().to_owned(), json!(format!("{} {edition}", it.id()))));
        assert_eq!(read, Value::Object(own.collect()));
        [seconds, cost]
    }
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
