//! Cloud tags, grains with spaces and `fields='*'`, in targets, counts, lists and jobs.

use brine_harness::{Fleet, Master};
use serde_json::{Value, json};

use super::{lines, minion};

fn tags(env: &str, team: &str) -> Value {
    json!([{"Key": "env", "Value": env}, {"Key": "Owning Team", "Value": team}])
}

fn grains_are_asked_as_they_come(fleet: &Fleet, masters: &[Master]) {
    let vms = json!([
        {"id": "a", "Tags": tags("prod", "R and D"), "Cost Center": "42", "type": "m5"},
        {"id": "b", "Tags": tags("dev", "prod"), "Cost Center": 7, "a:b": "\"q\"\u{9b}"},
        {"id": "c", "Tags": [{"name": "env", "value": "Prod"}, {"Key": "aws:eks:name", "Value": "k1"}]},
        {"id": "d", "Tags": []},
    ]);
    let small_chunks = json!({"resource_register_chunk_size": 1});
    let _edge = minion(fleet, &masters[0], "edge", json!({"vm": vms}), small_chunks);
    for master in masters {
        master.wait_for_count(json!({"vm": 4}));
        for (target, ids) in [
            ("G@Tags:env:prod", &["a", "c"][..]),
            ("P@Tags:env:(dev|test)$", &["b"]),
            ("T@vm and not G@Tags:env", &["d"]),
            ("G@Tags:aws:eks:name:k*", &["c"]),
            ("T@vm and not G@Tags:aws:eks:name:k2", &["a", "b", "c", "d"]),
            (r#"G@"Cost Center":42 or d"#, &["a", "d"]),
            (r#"G@Tags:'Owning Team':"R and D""#, &["a"]),
        ] {
            assert_eq!(master.preview(&["-C", target]), ids, "{target}");
        }
        let preview = |target| master.brine(&["--preview-target", "-C", target]);
        let split = preview("G@Tags:Key:env and G@Tags:Value:prod");
        assert_eq!(split.fails(0, "write G@Tags:env:prod").stdout, "- a\n- b\n");
        preview("G@Tags:evn:prod").fails(0, "did you mean `Tags:env`?");
        preview("G@Cost Center:42").fails(2, "in quotes");
        preview(r#"not G@Tags:env:"prod""#).fails(0, "quotes count only around");

        let counts = master.run(&["--out=json", "resource.count", "by=Tags:env"]);
        assert_eq!(
            counts.fails(0, "1 have no value").json(),
            json!({"Prod": 1, "dev": 1, "prod": 1})
        );
        let counts = master.run(&["--out=json", "resource.count", "by=Tags:aws:eks:name"]);
        assert_eq!(counts.fails(0, "3 have no value").json(), json!({"k1": 1}));
        let list =
            |arguments: &[&str]| master.run(&[&["resource.list"], arguments].concat()).ok().stdout;
        assert_eq!(
            list(&["fields=Tags:env,Cost Center", "format=csv"]),
            "id,type,minion,Tags:env,Cost Center\na,vm,edge,prod,42\nb,vm,edge,dev,7\nc,vm,edge,Prod,\nd,vm,edge,,\n"
        );
        assert_eq!(
            list(&["tgt=d", "fields=*"]),
            "id  type  minion  Tags  resource_id\nd   vm    edge    []    d\n"
        );
        let all = list(&["fields=Tags:env,*", "format=csv"]);
        assert!(all.starts_with("id,type,minion,Tags:env,Cost Center,Tags,a:b,resource_id,grains.type\na,vm,edge,prod,42,"), "{all}");
        assert!(all.contains(",,a,m5\n") && all.contains(r#","""q""?",b,"#), "{all}");
        let rows = |fields| Vec::from_iter(lines(&list(&["tgt=b", fields, "format=jsonl"])));
        let row = |grains| [json!({"id": "b", "type": "vm", "minion": "edge", "grains": grains})];
        let whole = master.answer(&["resource.show_grains", "vm", "b"]);
        assert_eq!(rows("fields=*"), row(whole));
        assert_eq!(
            rows("fields=Cost Center,Tags:env,no\"ne"),
            row(json!({"Cost Center": 7, "Tags:env": "dev", "no\"ne": null}))
        );
    }
}

#[test]
fn tags_and_spaces_work_in_targets_counts_and_lists() {
    let fleet = Fleet::new();
    grains_are_asked_as_they_come(&fleet, &[fleet.master("m1", json!({}))]);
}

#[test]
fn tags_and_spaces_work_on_a_ring() {
    let fleet = Fleet::new();
    let ring =
        json!({"cluster_cache_routing": {"resource_grains": "ring"}, "cluster_ring_replicas": 1});
    grains_are_asked_as_they_come(&fleet, &fleet.cluster::<3>(ring));
}

#[test]
fn a_queued_job_on_scattered_resources_meets_the_inventory_as_it_then_is() {
    let fleet = Fleet::new();
    let master = fleet.master("m1", json!({}));
    let vms = |removed: u32| {
        let numbers = (0..600).filter(move |&n| n != removed);
        numbers.map(|n| json!({"id": format!("vm-{n}"), "n": n, "odd": n % 2 == 1}))
    };
    let settings = json!({"resource_register_chunk_size": 8});
    let mut edge =
        minion(&fleet, &master, "edge", json!({"vm": Value::from_iter(vms(600))}), settings);
    let odd = || (1..600).step_by(2).map(|n| (format!("vm-{n}"), n));
    assert_eq!(master.job(&["-G", "odd:true", "grains.get", "n"]), Value::from_iter(odd()));

    // The minion learns of the removal while it is away from the master.
    let other = fleet.master("m2", json!({}));
    edge.kill();
    fleet.write("edge-vm.jsonl", String::from_iter(vms(301).map(|vm| format!("{vm}\n"))));
    edge.configure(json!({"master": other.address()}));
    edge.start();
    other.wait_for_count(json!({"vm": 599}));
    edge.kill();
    let queued = master.brine(&["--async", "--queue=600", "-G", "odd:true", "test.ping"]).ok();
    let jid = queued.stdout.split_whitespace().last().unwrap();
    edge.configure(json!({"master": master.address()}));
    edge.start();
    master.wait_for_answer(&["jobs.active"], |jobs| *jobs == json!({}));
    let mut expected = Value::from_iter(odd().map(|(id, _)| (id, true)));
    expected["vm-301"] = json!("ERROR: minion edge no longer lists this vm");
    assert_eq!(master.run(&["--out=json", "jobs.lookup_jid", jid]).json(), expected);
}
