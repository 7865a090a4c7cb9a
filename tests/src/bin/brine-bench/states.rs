//! A highstate that has nothing to change.

use brine_tests::harness::{Fleet, plant};
use serde_json::{Value, json};

use crate::Sizes;
use crate::measure::{repeat, timed};
use crate::report::Target::{AtMost, Unset};
use crate::report::{MS, Report};
use crate::salt::Salt;

const FILES: usize = 100;
const APPLY: [&str; 4] = ["-t", "120", "web", "state.apply"];

pub(crate) fn measure(sizes: &Sizes, report: &mut Report) {
    let fleet = Fleet::new();
    let [states, pillar, work] = ["states", "pillar", "work"].map(|name| fleet.dir().join(name));
    plant(&states, tree());
    let values = json!({"app": {"folder": work, "port": 8000, "peers": ["a", "b", "c"]}});
    plant(&pillar, [("top.sls", "base: {'*': [app]}"), ("app.sls", &values.to_string())]);
    let roots = json!({"file_roots": {"base": [states]}, "pillar_roots": {"base": [pillar]}});
    let master = fleet.master("m1", roots.clone());
    let minion = fleet.minion("web", &[&master], json!({}));
    master.job(&APPLY);

    let row = |report: &mut Report, what: &str, runs, target, apply: &dyn Fn() -> Value| {
        let [seconds] = repeat(runs, || {
            let (seconds, results) = timed(apply);
            let results = results.as_object().expect("the states have run").values();
            let unchanged = results.filter(|it| it["result"] == true && it["changes"] == json!({}));
            assert_eq!(unchanged.count(), FILES);
            [seconds]
        });
        report.row(what, &seconds, MS, target);
    };
    let what = format!("Apply {FILES} templated files through a master, no change");
    row(report, &what, sizes.quick_runs, AtMost(60.0), &|| master.job(&APPLY)["web"].take());
    row(report, "… by `brine-call`", sizes.quick_runs, Unset, &|| {
        minion.answer(&["state.apply"])
    });
    // That Salt finds nothing to change shows that it renders the same files.
    if let Some(salt) = Salt::start(&fleet, roots, &["web"], json!({})) {
        salt.job(&APPLY);
        row(report, "… in Salt, by `salt`", sizes.slow_runs, Unset, &|| {
            salt.job(&APPLY)["web"].take()
        });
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
