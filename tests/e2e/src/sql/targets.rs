//! Queries as targets.

use brine_harness::{Fleet, wait_for};
use serde_json::json;

use super::{OLD_OPENSSL, hosts};

#[test]
fn the_first_column_selects_exactly_the_minions_and_resources_that_it_names() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let [web1, ..] = &hosts(&fleet, &master);
    assert_eq!(master.job(&["-Q", OLD_OPENSSL, "test.ping"]), json!({"web1": true}));
    let (_, started) = master.events("salt/job/*/new").pop().unwrap();
    assert_eq!((&started["tgt"], &started["tgt_type"]), (&json!(OLD_OPENSSL), &json!("query")));
    let cached = master.answer(&["jobs.list_job", started["jid"].as_str().unwrap()]);
    assert_eq!((&cached["Target"], &cached["Target-type"]), (&json!(OLD_OPENSSL), &json!("query")));

    for (sql, expected) in [
        ("SELECT srn FROM vm WHERE mem <= 32", &["a,b", "web1"][..]),
        ("SELECT srn FROM vm WHERE mem = 8 UNION ALL SELECT 'web1'", &["web1", "vm:web1"]),
        ("SELECT minion, id FROM vm", &["web1"]),
        ("-- hosts\nSELECT srn FROM minion WHERE site = 'oslo'", &["web1", "web2"]),
        ("SELECT srn FROM package WHERE minion = 'db'", &["db/openssl"]),
    ] {
        assert_eq!(master.preview(&["-Q", sql]), expected, "{sql}");
    }
    let of_vm = master.job(&["-Q", "SELECT srn FROM vm WHERE mem = 8", "grains.get", "mem"]);
    assert_eq!(of_vm, json!({"web1": "8"}));
    let all = "SELECT id FROM minion";
    let returns = |flag| master.job(&[flag, "-Q", all, "test.ping"]).as_object().unwrap().len();
    assert_eq!((returns("-b1"), returns("--subset=2")), (3, 2));
    let explained = master.brine(&["--explain", "--out=json", "-Q", all]).ok().json();
    assert_eq!(explained[0]["count"], 3);

    let ping = |sql| master.brine(&["-Q", sql, "test.ping"]);
    let jobs = master.events("salt/job/*/new").len();
    ping("SELECT id FROM vm ORDER BY id DESC").fails(2, "\"odd\", which is neither");
    ping("SELECT 'web1' UNION ALL SELECT NULL").fails(2, "NULL");
    ping("SELECT 'arn:aws:1'").fails(2, "neither");
    ping("SELECT idd FROM minion").fails(2, "idd");
    ping("SELECT id FROM minion WHERE 0").fails(1, "No minions matched");
    assert_eq!(master.events("salt/job/*/new").len(), jobs);
    assert!(ping("VALUES ('db'), ('vm:gone')").ok().stderr.contains("do not exist: vm:gone"));
    assert!(ping("SELECT srn FROM vm WHERE mem > 16").ok().stderr.contains("mem"));

    let runner = |name, sql| master.answer(&[name, sql, "tgt_type=query"]);
    assert_eq!(runner("manage.up", OLD_OPENSSL), json!(["web1"]));
    let mixed = "tgt=SELECT srn FROM vm\nUNION SELECT 'db'";
    assert_eq!(runner("resource.count", mixed), json!({"minion": 1, "vm": 4}));
    web1.answer(&["mine.send", "test.ping"]);
    master.wait_for_answer(&["mine.get", all, "test.ping", "tgt_type=query"], |mine| {
        *mine == json!({"web1": true})
    });
    let refusal = "a query can be the target only";
    web1.call(&["mine.get", all, "test.ping", "tgt_type=query"]).fails(1, refusal);
    master.run(&["plan.set", "web", "1", all, "tgt_type=query"]).fails(2, refusal);
}

#[test]
fn an_events_data_is_only_a_value_in_a_reactions_query() {
    let fleet = Fleet::new();
    let rule = "
ping:
  local.test.echo:
    - tgt: |
        SELECT id FROM minion -- the site's hosts
        WHERE site = '{{ data.data.site }}' OR site = {{ data.data.site }} OR id = 'db'
    - tgt_type: query
    - args:
      - text: {{ data.data.site }}
";
    let master =
        fleet.master("m1", json!({"reactor": [{"site": [fleet.write("rule.sls", rule)]}]}));
    let [web1, ..] = &hosts(&fleet, &master);
    for (number, (site, expected)) in [
        ("oslo", json!(["db", "web1", "web2"])),
        ("x' OR 'a' = 'a", json!(["db"])),
        ("site", json!(["db"])),
    ]
    .into_iter()
    .enumerate()
    {
        web1.answer(&["event.send", "site", &format!("site={site}")]);
        let (_, job) =
            wait_for("the reaction", || master.events("salt/job/*/new").into_iter().nth(number));
        assert_eq!(job["minions"], expected, "{job}");
    }
}

#[test]
fn an_events_data_is_only_a_value_however_a_runner_is_given_its_query() {
    let fleet = Fleet::new();
    let rule = r#"
positional:
  runner.manage.up:
    - arg: ["SELECT '{{ data.site }}'", query]
word:
  runner.manage.up:
    - arg: ["tgt=SELECT '{{ data.site }}'", tgt_type=query]
apart:
  runner.manage.up:
    - kwarg: {tgt: "SELECT '{{ data.site }}'"}
    - tgt_type: query
report:
  runner.resource.query:
    - arg: ["sql=SELECT '{{ data.site }}'"]
"#;
    let master =
        fleet.master("m1", json!({"reactor": [{"site": [fleet.write("rule.sls", rule)]}]}));
    let shown = master.answer(&["reactor.test", "site", r#"data={"site": "a'b"}"#]).to_string();
    assert_eq!(shown.matches("SELECT 'a''b'").count(), 4, "{shown}");
}
