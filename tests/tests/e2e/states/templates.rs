//! What the templates of one run share, and what they know of their place.

use brine_tests::harness::Site;
use serde_json::json;

fn apply(site: &Site, sls: &str, others: &[(&str, &str)]) {
    site.set_files(&[&[("app.sls", sls)], others].concat());
    let outcome = site.run(&["state.apply", "app"]).outcome;
    assert_eq!(outcome.code, 0, "{outcome:#?}");
}

#[test]
fn a_change_to_what_pillar_get_gives_lasts_for_the_run() {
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
/inline: {file.managed: [contents: '{{ 1 | urlize }}', template: jinja]}
/served: {file.managed: [source: salt://bad, template: jinja]}
";
    site.set_files(&[("app.sls", sls), ("bad", "{{ 'a'.encode() }}\n{% if %}")]);
    let answer = site.call(&["--out=json", "state.check"]).json()["local"].take();
    assert_eq!(answer["lacking"], json!({"filter urlize": ["app.sls:2"]}));
    assert!(
        answer["unchecked"][0].as_str().unwrap().starts_with("bad, line 2: expected"),
        "{answer}"
    );
}
