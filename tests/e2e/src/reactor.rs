//! The reactor: rules, rule errors, and loops.

mod batches;
mod fairness;
mod once;
mod restore;
mod runners;

use std::path::PathBuf;

use brine_harness::{Fleet, Master, Minion, wait_for, wait_until};
use serde_json::{Value, json};

/// Settings with a local file for each glob.
fn rules(fleet: &Fleet, rules: &[(&str, &str)]) -> Value {
    let entry = |(n, (glob, text)): (usize, &(&str, &str))| json!({*glob: [fleet.write(&format!("rule{n}.sls"), text)]});
    json!({"reactor": Value::from_iter(rules.iter().enumerate().map(entry))})
}

/// A file to which each run of a rule appends a line.
struct Runs(PathBuf);

impl Runs {
    fn new(fleet: &Fleet) -> Self {
        Self(fleet.write("runs", ""))
    }

    /// A rule that makes the event's minion record and return what `word` prints, and then run
    /// `then`.
    fn rule(&self, word: &str, then: &str) -> String {
        let file = self.0.display();
        format!(
            "note_{{{{ data.seq }}}}:
  local.cmd.run:
    - tgt: {{{{ data['id'] }}}}
    - args:
      - cmd: echo {{{{ {word} | quote }}}} | tee -a {file}; {then}
"
        )
    }

    fn lines(&self) -> Vec<String> {
        std::fs::read_to_string(&self.0).unwrap().lines().map(str::to_owned).collect()
    }

    #[track_caller]
    fn wait_for(&self, line: &str) {
        wait_until("a reaction to run", || self.lines().iter().any(|it| it == line));
    }
}

fn send(minion: &Minion, tag: &str, n: impl std::fmt::Display) {
    // Without a daemon, nothing would send an event that is left in the outbox.
    let timeout = if minion.is_started() { "--timeout=0.3" } else { "--timeout=10" };
    let outcome = minion.call(&[timeout, "event.send", tag, &format!("n={n}")]);
    assert!(outcome.code == 0 || outcome.stderr.contains("it is queued"), "{outcome:?}");
}

/// Waits for at least `count` events that match `glob`, and returns their bodies.
#[track_caller]
fn logged(master: &Master, glob: &str, count: usize) -> Vec<Value> {
    wait_for(&format!("{count} of {glob} at {}", master.id()), || {
        let bodies = Vec::from_iter(master.events(glob).into_iter().map(|(_, body)| body));
        (bodies.len() >= count).then_some(bodies)
    })
}

#[test]
fn local_and_served_rules_start_jobs_with_the_events_data_as_data() {
    let fleet = Fleet::new();
    let old = "old:\n  local.test.arg:\n    - tgt: {{ data.id }}\n    - arg:\n      - {{ data.data.n }}\n      - tag={{ tag }}\n";
    let new = "new:\n  local.test.arg:\n    - tgt: 'G@id:{{ data.id }}'\n    - tgt_type: compound\n    - args:\n      - all: {{ data.data | json }}\n";
    std::fs::create_dir(fleet.dir().join("srv")).unwrap();
    fleet.write("srv/new.sls", new);
    let files = json!([fleet.write("old.sls", old), "salt://new.sls"]);
    let roots = json!({"base": [fleet.dir().join("srv")]});
    let master = fleet.master("m1", json!({"reactor": [{"app/*": files}], "file_roots": roots}));
    let minion = fleet.minion("a", &[&master], json!({}));

    let hostile = "runas=root\nevil:\n  local.test.ping:\n    - tgt: '*' {{ 7*7 }}";
    let data = json!({"n": hostile});
    minion.call(&["event.send", "app/x", &data.to_string()]).ok();
    let mut returns = logged(&master, "salt/job/*/ret/a", 2);
    returns.sort_by_key(|event| event["jid"].to_string());
    let expected = [
        json!({"args": [hostile], "kwargs": {"tag": "app/x"}}),
        json!({"args": [], "kwargs": {"all": data}}),
    ];
    assert_eq!(Vec::from_iter(returns.iter().map(|it| it["return"].clone())), expected);
    assert_eq!(logged(&master, "salt/job/*/new", 2)[0]["user"], "Reactor");

    let body = format!("data={}", json!({"id": "a", "data": {"n": 5}}));
    let would = master.answer(&["reactor.test", "app/y", &body]);
    assert_eq!((&would[0]["fun"], &would[0]["arg"]), (&json!("local.test.arg"), &json!([5])));
    assert_eq!(would[1]["targets"], json!(["a"]));
    master.run(&["reactor.test", "app/y"]).fails(1, "old.sls, line 3: `data.id` is undefined");
    assert_eq!(master.events("salt/job/*/new").len(), 2);
}

#[test]
fn a_broken_rule_is_reported_stops_no_other_and_works_as_soon_as_it_is_fixed() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let broken = "a:\n  local.test.ping:\n    - tgt: {{ data.id }}: b\n";
    let settings = rules(&fleet, &[("[ab]*", broken), ("app/*", &runs.rule("data.data.n", ""))]);
    let master = fleet.master("m1", settings);
    let minion = fleet.minion("a", &[&master], json!({}));
    send(&minion, "app/x", 1);
    runs.wait_for("1");
    let report = &logged(&master, "brine/reactor/error", 1)[0];
    assert!(report["error"].as_str().unwrap().contains("rule0.sls, line 3: bad YAML"), "{report}");

    // The rule also fails on its own error event, which is not reported again.
    let list = master.wait_for_answer(&["reactor.list"], |list| list[0]["errors"] == 2);
    assert_eq!(list[0]["last_error"]["tag"], "brine/reactor/error");
    assert!(list[0]["last_error"]["error"].as_str().unwrap().contains("undefined"), "{list}");
    assert_eq!((&list[1]["events"], &list[1]["errors"]), (&json!(1), &json!(0)));

    fleet.write(
        "rule0.sls",
        format!("{{% if tag == 'again' %}}{}{{% endif %}}", runs.rule("tag", "")),
    );
    send(&minion, "again", 2);
    runs.wait_for("again");
    assert_eq!(master.events("brine/reactor/error").len(), 1);
}

#[test]
fn an_invalid_setting_fails_startup() {
    let fleet = Fleet::new();
    let master = fleet.prepare_master("m1", json!({"reactor": [{"app/*": ["here.sls"]}]}));
    master.client("brine-master", &[]).fails(1, "neither the absolute path of a file nor");
}

#[test]
fn loops_through_a_jobs_events_and_through_event_send_are_cut_off_and_reported() {
    let fleet = Fleet::new();
    let by_return = "{% if data.fun == 'test.ping' %}\nr: {local.test.ping: [tgt: a]}\n{% endif %}";
    let by_event = "e: {local.event.send: [tgt: a, arg: [app/echo]]}";
    let master =
        fleet.master("m1", rules(&fleet, &[("salt/job/*/ret/*", by_return), ("app/*", by_event)]));
    let minion = fleet.minion("a", &[&master], json!({}));
    master.job(&["a", "test.ping"]);
    send(&minion, "app/echo", 0);

    assert!(logged(&master, "brine/reactor/loop", 2).iter().all(|it| it["depth"] == 8));
    let list = master.answer(&["reactor.list"]);
    for rule in list.as_array().unwrap() {
        assert_eq!((&rule["reactions"], &rule["cut_off"]), (&json!(8), &json!(1)), "{list}");
    }
}

#[test]
fn one_minions_storm_is_cut_off_and_reported_and_silences_no_other() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let mut settings = rules(&fleet, &[("app/*", &runs.rule("data.data.n", ""))]);
    settings["reactor_storm_limit"] = 3.into();
    let master = fleet.master("m1", settings);
    let [a, b] = ["a", "b"].map(|id| fleet.minion(id, &[&master], json!({})));
    (1..=6).for_each(|n| send(&a, "app/x", n));
    send(&b, "app/x", 7);

    logged(&master, "salt/job/*/ret/*", 4);
    let mut lines = runs.lines();
    lines.sort();
    assert_eq!(lines, ["1", "2", "3", "7"]);
    let reports = logged(&master, "brine/reactor/storm", 1);
    assert_eq!((reports.len(), &reports[0]["minion"]), (1, &json!("a")));
    assert_eq!(master.answer(&["reactor.list"])[0]["cut_off"], 3);
}

#[test]
fn a_new_reactor_ignores_old_events_and_a_start_event_finds_its_minion_by_grains() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let mut master = fleet.master("m1", json!({}));
    let old = fleet.minion("old", &[&master], json!({}));
    send(&old, "app/x", 1);
    logged(&master, "salt/minion/old/start", 1);
    let by_grain = "- tgt_type: grain\n    - tgt: id:";
    let rule = runs.rule("data.id", "").replace("- tgt: ", by_grain);
    master.configure(rules(&fleet, &[("app/*", &rule), ("salt/minion/*/start", &rule)]));
    master.restart();

    let _new = fleet.minion("new", &[&master], json!({}));
    runs.wait_for("new");
    let list = master.answer(&["reactor.list"]);
    assert_eq!((&list[0]["events"], &list[1]["events"]), (&json!(0), &json!(1)));
}

#[test]
fn a_cluster_reacts_once_to_a_decision_about_a_key_and_to_a_report() {
    let fleet = Fleet::new();
    let runs = Runs::new(&fleet);
    let page = runs.rule("tag ~ ' ' ~ data.get('act', 'now')", "").replace("{{ data['id'] }}", "a");
    let page = format!("{{% if data.get('id') != 'a' %}}\n{page}{{% endif %}}");
    let loaded = "{% load_yaml as it %}a: {{ data.data.n }}{% endload %}";
    let settings =
        rules(&fleet, &[("salt/key", &page), ("brine/reactor/error", &page), ("app/*", loaded)]);
    let masters = fleet.cluster::<3>(settings);
    let minion = fleet.minion("a", &masters.each_ref(), json!({}));
    drop(fleet.minion("b", &masters.each_ref(), json!({})));
    masters[1].key(&["-y", "-d", "b"]).ok();
    send(&minion, "app/x", 1);
    for master in &masters {
        logged(master, "salt/job/*/ret/a", 3 * masters.len());
        assert!(
            logged(master, "brine/reactor/error", 1)[0]
                .to_string()
                .contains("would be read as YAML")
        );
    }
    let mut lines = runs.lines();
    lines.sort();
    assert_eq!(lines, ["brine/reactor/error now", "salt/key accept", "salt/key delete"]);
}

#[test]
fn a_reaction_whose_minion_stays_away_is_reported() {
    let fleet = Fleet::new();
    let mut settings = rules(&fleet, &[("app/*", &Runs::new(&fleet).rule("1", ""))]);
    settings["reactor_queue"] = 1.into();
    let master = fleet.master("m1", settings);
    send(&fleet.prepare_minion("a", &[&master], json!({})), "app/x", 1);
    let report = &logged(&master, "brine/reactor/unfinished", 1)[0];
    assert_eq!([&report["id"], &report["fun"]], ["a", "cmd.run"]);
    master.reload();
    assert_eq!(master.answer(&["reactor.list"])[0]["events"], 1);
}
