//! Benchmarks a highstate that makes no changes.

use brine_harness::{Fleet, write_tree};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{Baseline, MS, Report, SECONDS};
use crate::salt::Salt;

const FILES: usize = 100;
const APPLY: [&str; 4] = ["-t", "120", "web", "state.apply"];

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let [states, pillar, work] = ["states", "pillar", "work"].map(|name| fleet.dir().join(name));
    write_tree(&states, tree());
    let values = json!({"app": {"folder": work, "port": 8000, "peers": ["a", "b", "c"]}});
    write_tree(&pillar, [("top.sls", "base: {'*': [app]}"), ("app.sls", &values.to_string())]);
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
    if let Some(salt) = Salt::start(&fleet, roots, &["web"]) {
        salt.job(&APPLY);
        let seconds = time(sizes.slow_runs, &|| salt.job(&APPLY)["web"].take());
        let what = format!("Apply {FILES} templated files, no change");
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
    let rest = [("top.sls".into(), "base: {'*': [app]}".into()), ("app/init.sls".into(), sls)];
    templates.chain(rest).collect()
}
