//! Benchmarks a state run that makes no changes, on a minion and over ssh.

use brine_harness::{Fleet, write_tree};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{repeat, timed};
use crate::report::Target::{AtLeast, AtMost, Unset};
use crate::report::{Baseline, MS, Report, SECONDS, TIMES, median};
use crate::salt::Salt;
use crate::ssh::Sshd;

const FILES: usize = 100;
const TOP: &str = "base: {'*': [app], 'T@ssh': [app]}";
const APPLY: [&str; 4] = ["-t", "120", "web", "state.apply"];

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let [states, pillar, work] = ["states", "pillar", "work"].map(|name| fleet.dir().join(name));
    write_tree(&states, tree());
    let values = json!({"app": {"folder": work, "port": 8000, "peers": ["a", "b", "c"]}});
    write_tree(&pillar, [("top.sls", TOP), ("app.sls", &values.to_string())]);
    let roots = json!({"file_roots": {"base": [states]}, "pillar_roots": {"base": [pillar]}});
    let master = fleet.master("m1", roots.clone());
    let minion = fleet.minion("web", &[&master], json!({}));
    master.job(&APPLY);

    let time = |runs, apply: &dyn Fn() -> Value| {
        let [seconds] = repeat(runs, || {
            let (seconds, results) = timed(apply);
            let results = results.as_object().expect("the states have run").values();
            let unchanged = results.filter(|it| it["result"] == true && it["changes"] == json!({}));
            assert_eq!(unchanged.count(), FILES);
            [seconds]
        });
        seconds
    };
    let what = format!("Apply {FILES} templated files through a master, no change");
    let brine = time(sizes.quick_runs, &|| master.job(&APPLY)["web"].take());
    report.row(&what, &brine, MS, AtMost(60.0));
    let seconds = time(sizes.quick_runs, &|| minion.answer(&["state.apply"]));
    report.row("… by `brine-call`", &seconds, MS, Unset);
    // Salt also finds nothing to change, which shows that it renders the same files.
    if let Some(salt) = Salt::start(&fleet, roots.clone(), &["web"]) {
        salt.job(&APPLY);
        let seconds = time(sizes.slow_runs, &|| salt.job(&APPLY)["web"].take());
        let what = format!("Apply {FILES} templated files, no change");
        report.compare_and_chart(Baseline::Salt, &what, SECONDS, &brine, &seconds);
    }

    let Some(sshd) = Sshd::start(&fleet) else {
        return report.note("States over ssh are left out, because there is no `sshd`.".into());
    };
    let roster = sshd.roster(&fleet, "host");
    let sources = json!({"resource_sources": {"ssh": {"roster": roster}}});
    let _gateway = fleet.minion("gateway", &[&master], sources);
    master.wait_for_count(json!({"ssh": 1}));
    let apply = || master.job(&["-t", "120", "host", "state.apply", "app"])["host"].take();
    // The first run copies the agent, and writes the host's id in the files.
    let (first, _) = timed(apply);
    let what = format!("Apply {FILES} templated files over ssh, no change");
    let brine = time(sizes.quick_runs, &apply);
    report.row(&what, &brine, MS, Unset);
    report.row("… the first run, which copies the agent and writes them", &[first], MS, Unset);
    if let Some(salt_ssh) = Salt::over_ssh(&fleet, roots, &roster) {
        let apply = || salt_ssh(&["host", "state.apply", "app"])["host"].take();
        apply();
        let seconds = time(sizes.slow_runs, &apply);
        let speed = median(&seconds) / median(&brine);
        report.row("… its speed, as a multiple of `salt-ssh`'s", &[speed], TIMES, AtLeast(10.0));
        report.compare_and_chart(Baseline::Salt, &what, SECONDS, &brine, &seconds);
    }
}

/// Each file has a template of its own, with a loop, pillar and a grain.
fn tree() -> Vec<(String, String)> {
    let sls = format!(
        "{{% for n in range({FILES}) %}}
{{{{ pillar.app.folder }}}}/{{{{ n }}}}.conf:
  file.managed:
    - source: salt://app/{{{{ n }}}}.jinja
    - template: jinja
    - mode: 640
    - makedirs: True
    - context: {{offset: {{{{ n }}}}}}
{{% endfor %}}"
    );
    let body = "host = {{ grains.id }}\nport = {{ pillar.app.port + offset }}
{% for peer in pillar.app.peers %}peer = {{ peer }}\n{% endfor %}";
    let templates = (0..FILES).map(|n| (format!("app/{n}.jinja"), format!("# file {n}\n{body}")));
    let rest = [("top.sls".into(), TOP.into()), ("app/init.sls".into(), sls)];
    templates.chain(rest).collect()
}
