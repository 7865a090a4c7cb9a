//! The functions and filters that need more than a template's own values, as jobs, in states and
//! in pillar. `crate::templates` compares the others with Salt.

use std::fs;
use std::net::TcpListener;

use brine_harness::Site;
use serde_json::{Value, json};

fn answer(site: &Site, words: &[&str]) -> Value {
    site.call(&[&["--out=json"], words].concat()).ok().json()["local"].take()
}

fn problem(site: &Site, words: &[&str]) -> String {
    let outcome = site.call(words);
    assert_ne!(outcome.code, 0, "{outcome:#?}");
    outcome.stdout + &outcome.stderr
}

/// The value of an expression in a state's template.
fn evaluate(site: &Site, expression: &str) -> Value {
    let expression = expression.replace("@ROOT@", &site.root.to_string_lossy());
    let template = format!("string={{{{ ({expression}) | json }}}}");
    answer(site, &["slsutil.renderer", &template, "default_renderer=jinja|json"])
}

#[test]
fn portable_functions_are_jobs_that_take_text_as_it_was_typed() {
    let site = Site::masterless();
    site.set_files(&[("web/defaults.yaml", "port: 80"), ("web/a.sls", "n: {{ n + pillar.n }}")]);
    site.set_pillar(&json!({"n": 2, "tier": "prod"}));
    for (words, expected) in [
        (&["hashutil.base64_b64encode", "007"][..], json!("MDA3")),
        (&["network.calc_net", "1:2:3:4:5:6:7:8", "32"], json!("1:2::/32")),
        (&["random.get_str", "3", "chars=0"], json!("000")),
        (&["slsutil.merge", "{a: {x: 1}}", "{a: {z: 2}}"], json!({"a": {"x": 1, "z": 2}})),
        (&["file.join", "/a", "007"], json!("/a/007")),
        (&["defaults.get", "web:port"], json!(80)),
        (&["slsutil.renderer", "salt://web/a.sls", "n=5"], json!({"n": 7})),
        (&["match.filter_by", "{'db*': 1, 'web*': 2}", "minion_id=db1"], json!(1)),
        (&["match.search_by", "{a: ['db*'], b: ['G@kernel:Linux']}"], json!(["b"])),
        (&["pillar.filter_by", "{'pro*': 1, default: 2}", "tier"], json!(1)),
        (&["config.get", "tcp_pub_port"], json!(4510)),
        (&["config.get", "virt:tunnel"], json!(false)),
        (&["network.interface_ip", "lo"], json!("127.0.0.1")),
        (&["network.ip_networks", "lo", "True"], json!(["127.0.0.0/8"])),
    ] {
        assert_eq!(answer(&site, words), expected, "{words:?}");
    }
    assert_ne!(answer(&site, &["random.get_str"]), answer(&site, &["random.get_str"]));
    let by_id = format!("hash={}", Site::ID);
    assert_eq!(
        answer(&site, &["random.seed", "1000000"]),
        answer(&site, &["random.seed", "1000000", &by_id])
    );
    for (words, expected) in [
        (&["random.get_str", "1000000000000"][..], "more than the limit"),
        (&["network.calc_net", "10.0.0.1/33"], "network.calc_net: this is not an address"),
        (&["network.hw_addr", "absent0"], "there is no interface"),
        (&["slsutil.renderer", "string=a", "default_renderer=gpg"], "must be jinja, yaml or json"),
    ] {
        assert!(problem(&site, words).contains(expected), "{words:?}");
    }
}

#[test]
fn filters_look_at_the_host_and_bytes_survive_pillar() {
    let site = Site::masterless();
    site.fleet.write("pillar/data.sls", "key: !!binary /wAB\nword: !!binary YWJj");
    let blob = site.root.join("blob");
    answer(&site, &["hashutil.base64_decodefile", "/wAB", blob.to_str().unwrap()]);
    assert_eq!(fs::read(blob).unwrap(), [255, 0, 1]);
    fs::write(site.root.join("empty"), "").unwrap();
    let listener = TcpListener::bind("127.0.0.1:0").unwrap();
    let port = listener.local_addr().unwrap().port();
    let expression = format!(
        "['@ROOT@/blob' | is_bin_file, '@ROOT@/blob' | is_text_file, '@ROOT@/empty' | is_empty, \
         '@ROOT@/no' | is_empty, '@ROOT@/blob' | file_hashsum('md5') == pillar.key | md5, \
         pillar.key | base64_encode, pillar.word, salt['hashutil.base64_encodefile']('@ROOT@/blob'), \
         'root' | get_uid, 'no such program' | which, '127.0.0.1' | dns_check({port}), \
         salt['network.connect']('127.0.0.1', {port}).result, ifelse('db*', 1, 'web*', 2, 3), \
         show_full_context().saltenv, lipsum(2, false, 3, 4).split() | length, \
         grains.pythonversion[0], grains.master == opts.master, grains.fqdn_ip4 is list]"
    );
    let expected = json!([
        true,
        false,
        true,
        false,
        true,
        "/wAB",
        "abc",
        "/wAB\n",
        0,
        null,
        "127.0.0.1",
        true,
        2,
        "base",
        6,
        3,
        true,
        true
    ]);
    assert_eq!(evaluate(&site, &expression), expected);
}

#[test]
fn a_nested_render_has_the_limits_and_functions_of_the_outer_one() {
    let site = Site::masterless();
    site.set_files(&[
        ("loop.yaml", "{{ salt['slsutil.renderer']('salt://loop.yaml') }}"),
        ("inner.yaml", "{% do salt['cmd.run']('touch @ROOT@/ran') %}"),
        ("app.sls", "{% do salt['slsutil.renderer']('salt://inner.yaml') %}"),
    ]);
    assert!(problem(&site, &["slsutil.renderer", "salt://loop.yaml"]).contains("recursion deeper"));
    let check = site.call(&["--out=json", "state.check"]).json()["local"].take();
    assert_eq!((&check["not_run"], site.read("ran")), (&json!(["cmd.run"]), None));
}

#[test]
fn a_pillar_tests_for_any_file_but_reads_only_its_own_and_draws_anew_each_time() {
    let site = Site::with_master();
    let outside = site.fleet.write("outside.sls", "secret: hunter2");
    let own = site.fleet.write("pillar/own.yaml", "host: {{ grains.id }}");
    let data = format!(
        "seen: {{{{ [salt['pillar.file_exists']('own.yaml'), salt['pillar.file_exists']('no.sls'), \
         salt['file.file_exists']({outside:?}), salt['file.directory_exists']({outside:?}), \
         salt['slsutil.renderer']({own:?}).host, salt['match.filter_by']({{'web*': 1}})] | json }}}}\n\
         token: {{{{ salt['random.get_str'](punctuation=false) | json }}}}"
    );
    site.fleet.write("pillar/data.sls", data);
    let items = || answer(&site, &["pillar.items", "unmask=True"]);
    let (first, second) = (items(), items());
    assert_eq!(first["seen"], json!([true, false, true, false, Site::ID, 1]));
    assert_ne!(first["token"], second["token"]);

    std::os::unix::fs::symlink(&outside, site.fleet.dir().join("pillar/link")).unwrap();
    for call in [
        format!("salt['slsutil.renderer']({outside:?})"),
        format!("salt['file.read']({:?})", site.fleet.dir().join("pillar/link")),
        format!("{outside:?} | file_hashsum"),
        "salt['slsutil.renderer']('salt://../outside.sls')".into(),
    ] {
        site.fleet.write("pillar/data.sls", format!("v: {{{{ {call} | json }}}}"));
        assert!(problem(&site, &["pillar.items"]).contains("data.sls, line 1"), "{call}");
    }
}
