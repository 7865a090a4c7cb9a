//! `select` and `id_field` on JSON and YAML.

use serde_json::json;

use super::{Host, sample};

fn select(expression: &str) -> String {
    format!("file: a.json\nselect: '{expression}'")
}

#[test]
fn the_lines_that_an_error_suggests_load_the_document() {
    let host = Host::new();
    let advised = |source: &str| host.ids(&host.follow_advice(source));
    for (file, ids) in [
        ("ec2.json", &["i-0a", "i-0b"][..]),
        ("pods.json", &["u1", "u2"]),
        ("ansible.json", &["bare", "web1", "web2"]),
        (
            "terraform.json",
            &["aws_instance.web[0]", r#"module.db.aws_db_instance.main["eu"]"#, "aws_vpc.main"],
        ),
    ] {
        assert_eq!(advised(&format!("file: {:?}", sample(file))), ids);
    }
    let large = format!(r#"{{"items": [{{"id": "a"}}], "pad": "{}"}}"#, "x".repeat(5 << 20));
    for (file, text) in [
        ("a.json", r#"{"data": {"it's-all": [{"name": "a"}]}, "errors": []}"#),
        ("a.json", r#"{"a": {"n": 1}}"#),
        ("a.json", &large),
        ("a.yaml", "hosts:\n- id: a\n"),
        ("a.yaml", "hosts:\n  a: {n: 1}\n"),
        ("a.yaml", "data:\n  hosts:\n  - id: a\n"),
        ("a", "- id: a\n"),
    ] {
        host.0.write(file, text);
        assert_eq!(advised(&format!("file: {file}")), ["a"], "{text:.80}");
    }
}

#[test]
fn a_wrong_key_is_an_error_and_an_empty_list_is_empty() {
    let host = Host::new();
    let items = r#"[{"id": 1, "state": "on", "token": "hunter2"}]"#;
    host.0.write("a.json", format!(r#"{{"items": {items}, "none": [], "nil": null}}"#));
    for (expression, why) in [
        (".itmes[]", r#"did you mean "items"?"#),
        (".Items[]?", r#"did you mean "items"?"#),
        (".itmes", r#"did you mean "items"?"#),
        (".itmes[] | {id}", r#"did you mean "items"?"#),
        ("(.itmes // [])[]", r#"did you mean "items"?"#),
        ("[.itmes[]?]", r#"did you mean "items"?"#),
        (r#".items[] | select(.stat == "on")"#, r#"did you mean "state"?"#),
        (".items | map(select(.colour))", r#"there is no key "colour""#),
        (".results[]?", r#"has no key "results" (it has "items", "none", "nil")"#),
        (".nil[]", ".nil is null"),
        (".items.id", ".items is a list"),
        (".items[] | .token + 1", "cannot calculate text + 1"),
        (".items[] | (.id)", "the expression gives a number"),
        (".items[", "the jq expression ends early"),
    ] {
        host.refuse(&select(expression), why);
    }
    for expression in [
        ".none[]",
        ".none",
        ".nil[]?",
        ".none[].inner[]",
        ".none[] | select(.state)",
        r#".items[] | select(.state == "off")"#,
        ".items[] | select(.spare // false)",
    ] {
        assert_eq!(host.read(&select(expression)), json!({}), "{expression}");
    }
    host.0.write("a.json", format!(r#"{{"items": {items}, "more": "#));
    host.refuse(&select(".items[]"), "cut short");
    host.refuse(&select(".items[] | {id}"), "not valid JSON: EOF while parsing a value at line 1");
}

#[test]
fn a_path_and_an_expression_keep_numbers_and_the_order_of_keys() {
    let host = Host::new();
    let record =
        r#"{"z":18446744073709551615,"id":1.10,"serial":89014103211118510720,"a":0.1,"f":2.0}"#;
    host.0.write("a.json", format!("{{\"a b\": [[{record}]]}}\r\n{{\"a b\": [[{{\"id\": 2}}]]}}"));
    let expected = r#"{"1.10":{"z":18446744073709551615,"serial":"89014103211118510720","a":0.1,"f":2.0},"2":{}}"#;
    for expression in [r#"."a b"[][]"#, r#".["a b"] | .[]"#, r#"."a b"[0][] | select(.id)"#] {
        assert_eq!(host.read(&select(expression)).to_string(), expected);
    }
}

#[test]
fn an_id_is_a_field_a_path_or_several() {
    let host = Host::new();
    host.0.write("a.json", r#"{"a:b": "x", "a": {"b": "y", "c:d": [1.10]}, "e": ""}"#);
    let read = |id_field| host.read(&format!("file: a.json\nid_field: {id_field}"));
    assert_eq!(read("a:b"), json!({"x": {"a": {"b": "y", "c:d": [1.1]}, "e": ""}}));
    assert_eq!(read("['A:c:d:0', 'a:b']")["1.10/x"]["a:b"], "x");
    host.refuse("file: a.json\nid_field: ['a:b', e]", r#"line 1: "e" is empty"#);
    host.refuse("file: a.json\nid_field: a:z", r#"the record has no field "a:z""#);
    host.refuse("file: a.json\nid_field: .a.b", r#"write "a:b" for ".a.b""#);
    let tagged = format!(
        "file: {:?}\nselect: .Reservations[].Instances\nid_field: Tags:Name",
        sample("ec2.json")
    );
    assert_eq!(host.ids(&tagged), ["web1", "web2"]);
}

#[test]
fn an_expression_stays_within_its_limits() {
    let host = Host::new();
    host.0.write("a.json", r#"{"id": 1} {"id": 2}"#);
    for (expression, why) in [
        ("def f: 1 + f; f", "recursed too deeply"),
        (r#"{id: ("x" * 2000000000)}"#, "its memory limit of 1 GiB"),
        ("def f: f; f", "its time limit of 5 s"),
        ("., halt", "halted"),
        ("{id: env.SECRET}", "the environment cannot be read"),
        ("{id: $ENV.SECRET}", "`$ENV`, which is not defined"),
        ("input", "`input`, which is not defined"),
        (r#"include "a"; ."#, "cannot import files"),
    ] {
        host.refuse(&select(expression), why);
    }
    let pad = r#"printf '{"pad": "'; head -c 70000000 /dev/zero | tr '\0' x; echo '", "items": [{"id": 1}]}'"#;
    host.0.write("large.sh", pad);
    host.refuse("command: [sh, large.sh]\nselect: .items[0]", "larger than 64 MiB");
    assert_eq!(host.ids("command: [sh, large.sh]\nselect: .items[]"), ["1"]);
    host.refuse("command: [sh, -c, 'cat a.json; exit 3']\nselect: '{id}'", "status 3");
}

#[test]
fn yaml_is_a_list_a_map_by_id_or_several_documents() {
    let host = Host::new();
    let grains = "{country: NO, v: 1.10, mac: 52:54:00:12:34:56, n: 16, f: 0.5, up: true}";
    let expected = json!({"b": {}, "007": {
        "country": "NO", "v": "1.10", "mac": "52:54:00:12:34:56", "n": 16, "f": 0.5, "up": true,
    }});
    for text in [
        format!("- id: 007\n  <<: {grains}\n- id: b\n"),
        format!("\u{feff}# hosts\r\n007: {grains}\r\nb:"),
        format!("%YAML 1.1\n---\nid: 007\n<<: {grains}\n...\n---\nid: b\n---\n"),
    ] {
        host.0.write("a.yaml", &text);
        assert_eq!(host.read("file: a.yaml"), expected, "{text}");
    }
    host.0.write("a.yaml", "items:\n- {id: a}\n---\nitems:\n- {id: b}\n");
    assert_eq!(host.ids("command: [cat, a.yaml]\nselect: .items[]"), ["a", "b"]);
    host.refuse("file: a.yaml\nselect: .item[]", r#"did you mean "items"?"#);
    for (text, why) in [
        ("# none\n---\n", "it has only comments"),
        ("hosts:\n", r#"line 1: the record has no field "id""#),
        ("\nid: a\n---\nid: b\nid: c\n", "line 5, column 1: the key `id` is repeated"),
        ("- id: a\n- b\n", "line 2: expected a record"),
        ("- id: a\n\n- id: a\n", "at line 1 and at line 3"),
    ] {
        host.0.write("a.yaml", text);
        host.refuse("file: a.yaml", why);
    }
}
