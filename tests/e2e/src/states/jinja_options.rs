//! The settings `jinja_env` and `jinja_sls_env`.

use brine_harness::{Site, write_tree};
use serde_json::json;

#[test]
fn a_masters_options_reach_sls_files_pillar_and_templates_and_a_header_changes_them() {
    let mut site = Site::with_master();
    let sls = "
% for name in ['plain', 'own']
<< name >>: {file.managed: [name: ROOT/<< name >>, source: salt://<< name >>, template: jinja]}
% endfor";
    let body = "  {% if true %}\n{{ pillar.n }}\n  {% endif %}\n";
    site.set_files(&[
        ("s.sls", &sls.replace("ROOT", site.root.to_str().unwrap())),
        ("plain", body),
        ("own", &format!("#jinja2: {{\"trim_blocks\": false}}\n{body}")),
    ]);
    let pillar = site.fleet.dir().join("own-pillar");
    write_tree(&pillar, [("top.sls", "base: {'*': [{{ 'p' }}]}"), ("p.sls", "n: << 1 + 1 >>")]);
    let master = site.master.as_mut().unwrap();
    master.configure(json!({
        "pillar_roots": {"base": [pillar]},
        "jinja_env": {"trim_blocks": true},
        "jinja_lstrip_blocks": true,
        "jinja_sls_env": {
            "line_statement_prefix": "%", "variable_start_string": "<<", "variable_end_string": ">>",
        },
    }));
    master.restart();
    site.call(&["state.apply", "s"]).ok();
    assert_eq!([site.read("plain").unwrap(), site.read("own").unwrap()], ["2\n\n", "\n2\n\n"]);
    site.call(&["state.check"]).ok();

    for (value, why) in
        [(json!("on"), "expected a map"), (json!({"block_start_string": "{{"}), "must differ")]
    {
        site.minion.configure(json!({"jinja_env": value}));
        site.call(&["test.ping"]).fails(1, why);
    }
}
