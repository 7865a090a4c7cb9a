//! Numeric keys and integers beyond 64 bits, on every path that user data takes. The output is
//! compared as text, since `serde_json` would round such an integer.

use brine_harness::{Site, previous_release, wait_for};

use super::*;

const BIG: &str = "123456789012345678901234567890";

/// The data as YAML, and as Python prints it. The last key is a string.
const DATA: &str =
    "{100: 'deny', 5: 123456789012345678901234567890, 20: -18446744073709551617, '7': '8'}";

const AS_YAML: &str =
    "100: deny 5: 123456789012345678901234567890 20: -18446744073709551617 '7': '8'";

const AS_JSON: &str =
    r#"{"100":"deny","5":123456789012345678901234567890,"20":-18446744073709551617,"7":"8"}"#;

fn site() -> Site {
    let mut site = Site::with_master();
    let pillar =
        format!("root: {}\ndata: {DATA}\nrules: {{100: c, 5: a, 20: b}}", site.root.display());
    site.fleet.write("pillar/data.sls", pillar);
    site.minion.configure(json!({"pillar_mask_output": false}));
    site
}

fn start(site: &mut Site) {
    site.minion.start();
    let master = site.master.as_ref().unwrap();
    wait_until("the minion", || master.brine(&[Site::ID, "saltutil.refresh_pillar"]).code == 0);
}

/// Collapses each run of whitespace into one space.
fn words(text: &str) -> String {
    Vec::from_iter(text.split_whitespace()).join(" ")
}

/// YAML shows the type of each key and value. Their order is not compared.
#[track_caller]
fn assert_has_data(yaml: &str) {
    let entries = Vec::from_iter(AS_YAML.split(' '));
    for entry in entries.chunks(2).map(|it| it.join(" ")) {
        assert!(
            yaml.lines().any(|line| line.trim_start_matches([' ', '-']) == entry),
            "{entry} in {yaml}"
        );
    }
}

#[test]
fn a_pillar_keeps_them_through_a_master_in_each_output_and_for_targets() {
    let mut site = site();
    start(&mut site);
    let master = site.master.as_ref().unwrap();
    for call in [&["pillar.items"][..], &["pillar.get", "data"]] {
        let shown = |out| {
            let job = master.brine(&[&[out, Site::ID], call].concat());
            [job.ok().stdout, site.call(&[&[out], call].concat()).ok().stdout]
        };
        shown("--out=yaml").iter().for_each(|yaml| assert_has_data(yaml));
        for json in shown("--out=json") {
            assert!(json.replace([' ', '\n'], "").contains(AS_JSON), "{json}");
        }
        for nested in shown("--out=nested") {
            let sorted = format!("5: {BIG} 20: -18446744073709551617 100: deny");
            assert!(words(&nested).contains(&sorted), "{nested}");
        }
    }
    assert_has_data(&master.run(&["--out=yaml", "pillar.show_pillar", Site::ID]).ok().stdout);
    assert_eq!(
        words(&site.call(&["--out=yaml", "pillar.get", "data:5"]).ok().stdout),
        format!("local: {BIG}")
    );
    for target in [format!("data:5:{BIG}"), "data:100:deny".into(), "rules:20".into()] {
        assert_eq!(master.preview(&["-I", &target]), [Site::ID], "{target}");
    }
    assert!(master.preview(&["-I", "data:5:123456789012345678901234567891"]).is_empty());
}

#[test]
fn templates_and_serialized_files_get_them_from_pillar_and_from_an_argument() {
    let site = site();
    let template = "{% for n, rule in pillar.rules | dictsort %}{{ n + 1 }}{{ rule }} {% endfor %}\
                    {{ pillar.data[5] + 1 }} {{ pillar.data }} {{ pillar.given }}";
    site.set_files(&[("rules", template)]);
    let sls = "
t: {file.managed: [name: '@ROOT@/t', source: 'salt://rules', template: jinja]}
y: {file.serialize: [name: '@ROOT@/y', dataset_pillar: data, serializer: yaml]}
g: {file.serialize: [name: '@ROOT@/g', dataset: {{ pillar.given | yaml }}, serializer: yaml]}
j: {file.serialize: [name: '@ROOT@/j', dataset_pillar: data, serializer: json]}";
    let given = format!("pillar={{given: {DATA}}}");
    site.apply(sls, &[&given]).assert_summary("t:changed y:changed g:changed j:changed");
    let read = |name| site.read(name).unwrap();
    assert_eq!(
        read("t").trim(),
        format!("6a 21b 101c 123456789012345678901234567891 {DATA} {DATA}")
    );
    ["y", "g"].into_iter().for_each(|name| assert_has_data(&read(name)));
    assert!(read("j").contains(&format!(r#""5": {BIG}"#)), "{}", read("j"));
    site.apply(sls, &[&given]).assert_summary("t:ok y:ok g:ok j:ok");
}

#[test]
fn arguments_and_returns_keep_them_in_the_job_cache_across_a_restart() {
    let mut site = site();
    start(&mut site);
    let master = site.master.as_mut().unwrap();
    for call in [&["test.echo", DATA][..], &["test.arg", &format!("named={DATA}")]] {
        let ran = master.brine(&[&["--show-jid", "--out=yaml", Site::ID], call].concat()).ok();
        assert_has_data(&ran.stdout);
        let jid = ran.stderr.trim().strip_prefix("jid: ").unwrap();
        let assert_cached = |master: &Master| {
            assert_has_data(&master.run(&["--out=yaml", "jobs.lookup_jid", jid]).ok().stdout);
            assert_has_data(&master.run(&["--out=yaml", "jobs.list_jobs"]).ok().stdout);
        };
        assert_cached(master);
        master.restart();
        assert_cached(master);
        wait_until("the minion", || master.brine(&[Site::ID, "test.ping"]).code == 0);
    }
}

#[test]
fn the_mine_and_the_grains_keep_them() {
    let mut site = site();
    site.fleet.write("pillar/top.sls", "base: {'*': [data, more]}");
    let mine = format!("mine_functions: {{defined: {{mine_function: test.echo, text: {DATA}}}}}");
    site.fleet.write("pillar/more.sls", mine + "\nseen: {{ grains.get('table') }}");
    start(&mut site);
    let master = site.master.as_ref().unwrap();
    let job = |call: &[&str]| master.brine(&[&["--out=yaml", Site::ID], call].concat()).ok().stdout;
    job(&["mine.update"]);
    job(&["mine.send", "sent", "mine_function=pillar.get", "data"]);
    for name in ["defined", "sent"] {
        assert_has_data(&site.call(&["--out=yaml", "mine.get", "*", name]).ok().stdout);
    }

    job(&["grains.setval", "table", DATA]);
    assert_has_data(&job(&["grains.get", "table"]));
    assert_has_data(&job(&["pillar.get", "seen"]));
    assert_has_data(&site.call(&["--out=yaml", "grains.get", "table"]).ok().stdout);
    assert_has_data(
        &master.run(&["--out=yaml", "resource.show_grains", "minion", Site::ID]).ok().stdout,
    );
    assert_eq!(master.preview(&["-G", &format!("table:5:{BIG}")]), [Site::ID]);
}

#[test]
fn an_event_keeps_them_for_the_log_and_for_a_reactor() {
    let fleet = Fleet::new();
    let rule = "r: {local.test.arg: [tgt: a, args: [whole: {{ data.data.table }}, next: {{ data.data.table[5] + 1 }}]]}";
    let master =
        fleet.master("m1", json!({"reactor": [{"app/x": [fleet.write("rule.sls", rule)]}]}));
    let minion = fleet.minion("a", &[&master], json!({}));
    minion.answer(&["--timeout=60", "event.send", "app/x", &format!("table={DATA}")]);
    let logged = master.run(&["state.event", "app/x", "since=0", "follow=False"]).ok().stdout;
    assert!(logged.replace(' ', "").contains(AS_JSON), "{logged}");

    let (_, body) = wait_for("the reaction", || master.events("salt/job/*/ret/a").pop());
    let jid = body["jid"].as_str().unwrap();
    let returned = master.run(&["--out=yaml", "jobs.lookup_jid", jid]).ok().stdout;
    assert_has_data(&returned);
    assert!(returned.contains("next: 123456789012345678901234567891\n"), "{returned}");
}

#[test]
fn a_minion_of_the_previous_release_gets_them_as_text() {
    let Some(_) = previous_release() else { return };
    let mut site = site();
    site.minion.use_previous_release(true);
    start(&mut site);
    let master = site.master.as_ref().unwrap();
    let as_text = json!({"100": "deny", "5": BIG, "20": "-18446744073709551617", "7": "8"});
    for call in [["pillar.get", "data"], ["test.echo", DATA]] {
        assert_eq!(master.job(&[Site::ID, call[0], call[1]])[Site::ID], as_text, "{call:?}");
    }
    let bare = master.job(&[Site::ID, "test.arg", BIG, &format!("n={BIG}")]);
    assert_eq!(bare[Site::ID], json!({"args": [BIG], "kwargs": {"n": BIG}}));
}
