//! The context of templates, and the state that they share within one run.

use brine_harness::Site;
use serde_json::json;

fn apply(site: &Site, sls: &str, others: &[(&str, &str)]) {
    site.set_files(&[&[("app.sls", sls)], others].concat());
    let outcome = site.run(&["state.apply", "app"]).outcome;
    assert_eq!(outcome.code, 0, "{outcome:#?}");
}

#[test]
fn mutating_the_result_of_pillar_get_lasts_for_the_run() {
    let site = Site::masterless();
    site.set_pillar(&json!({"app": {"port": 80}}));
    let sls = "\
{% do salt['pillar.get']('app').update(port=81) %}{% do pillar.app.update(port=82) %}
@ROOT@/sls: {file.managed: [contents: \"{{ salt['config.get']('app:port') }} {{ pillar.app.port }}\"]}
@ROOT@/template: {file.managed: [source: salt://port, template: jinja]}
@ROOT@/state: {file.managed: [contents_pillar: app:port]}
";
    apply(&site, sls, &[("port", "{{ pillar.app.port }}\n")]);
    let read = ["sls", "template", "state"].map(|name| site.read(name).unwrap());
    assert_eq!(read, ["81 82\n", "81\n", "81\n"]);
}

#[test]
fn a_grain_that_a_template_sets_is_seen_at_once() {
    let site = Site::masterless();
    let sls = "\
{% do salt['grains.setval']('shelf', 7) %}
@ROOT@/seen: {file.managed: [contents: \"{{ salt['grains.get']('shelf') }} {{ grains.osrelease_info is list }}\"]}
";
    apply(&site, sls, &[]);
    assert_eq!(site.read("seen").unwrap(), "7 False\n");
}

#[test]
fn a_check_reads_inline_templates_and_finds_bad_syntax_in_any() {
    let site = Site::masterless();
    let sls = "\
#!yaml
/inline: {file.managed: [contents: '{{ 1 | shout }}', template: jinja]}
/served: {file.managed: [source: salt://bad, template: jinja]}
";
    site.set_files(&[("app.sls", sls), ("bad", "{{ 'a'.encode() }}\n{% if %}")]);
    let answer = site.call(&["--out=json", "state.check"]).json()["local"].take();
    assert_eq!(answer["lacking"], json!({"filter shout": ["app.sls:2"]}));
    assert!(
        answer["unchecked"][0].as_str().unwrap().starts_with("bad, line 2: expected"),
        "{answer}"
    );
}

#[test]
fn a_check_renders_state_templates_and_names_missing_grains() {
    let site = Site::masterless();
    let sls = "\
/good: {file.managed: [source: ['salt://absent', 'salt://good', 'salt://bad'], template: jinja, context: {n: 1}]}
/bad: {file.managed: [source: salt://bad, template: jinja]}
";
    let good =
        "{{ n }} {{ name }} {{ salt['grains.get']('gpus', []) }} {{ 'absent.install' in salt }}";
    site.set_files(&[("app.sls", sls), ("good", good), ("bad", "{{ '%s' % (1, 2) }}")]);
    let answer = site.call(&["--out=json", "state.check"]).json()["local"].take();
    assert_eq!(
        answer["lacking"],
        json!({"function absent.install": ["good:1"], "grain gpus": ["good:1"]})
    );
    assert_eq!(
        answer["unchecked"],
        json!(["bad, line 1: the format has fewer fields than values"])
    );
}

#[test]
fn config_functions_give_pillar_in_its_order_and_mixed_keys_are_not_sorted() {
    let site = Site::masterless();
    site.fleet
        .write("pillar/data.sls", "rules: {100: deny, 5: office}\nmixed: {100: a, 5: b, z: c}");
    let sls = "\
@ROOT@/order: {file.managed: [source: salt://order, template: jinja]}
@ROOT@/mixed: {file.serialize: [dataset_pillar: mixed]}
";
    let order = "{{ salt['config.option']('rules') | yaml }} {{ opts.saltenv }} \
        {{ salt['config.get']('rules', merge='recurse') | yaml }}";
    apply(&site, sls, &[("order", order)]);
    assert_eq!(site.read("order").unwrap(), "{100: deny, 5: office} base {100: deny, 5: office}");
    assert_eq!(site.read("mixed").unwrap(), "100: a\n5: b\nz: c\n");
}
