use brine_wire::value::json;
use clap::{Parser, ValueEnum};

use super::*;
use crate::terminal;

#[derive(Parser)]
struct Command {
    #[command(flatten)]
    output: OutputFlags,
}

/// Returns the content of an existing output file after `write` prints to it with these flags.
fn printed(flags: &str, write: impl FnOnce(&mut Printer) -> io::Result<()>) -> String {
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, "old\n").unwrap();
    let words = ["brine", "--out-file", file.path().to_str().unwrap()];
    let command = Command::parse_from(words.into_iter().chain(flags.split_whitespace()));
    write(&mut command.output.open(None, OutputSettings::default()).unwrap()).unwrap();
    std::fs::read_to_string(file).unwrap()
}

fn whole(flags: &str, value: &Value) -> String {
    printed(flags, |printer| printer.print(value))
}

fn every_layout() -> impl Iterator<Item = String> {
    Format::value_variants().iter().flat_map(|format| {
        let name = format.to_possible_value().unwrap().get_name().to_owned();
        ["", "--out-indent -1", "--out-indent=3"].map(|indent| format!("--out={name} {indent}"))
    })
}

fn any_text(random: &mut fastrand::Rng) -> String {
    let words = ["a", "é", " ", " ", "no", "1", ".", "-", "a rather long run of several words"];
    let syntax = [":", "#", "'", "\"", "\\", ",", "?", "[", "\n", "\n", "<<"];
    let controls = ["\t", "\r", "\x1b", "\x7f", "\u{9b}", "\u{85}", "\u{202e}", "\u{2028}", "🙂"];
    let pieces = [&words[..], &syntax, &controls][..random.usize(1..=3)].concat();
    let most = if random.bool() { 4 } else { 40 };
    (0..random.usize(..most)).map(|_| pieces[random.usize(..pieces.len())]).collect()
}

fn any_value(random: &mut fastrand::Rng, depth: usize) -> Value {
    match random.usize(..if depth == 0 { 3 } else { 5 }) {
        0 => json!([null, true, -7, 2.0, 1e-7])[random.usize(..5)].clone(),
        1 | 2 => any_text(random).into(),
        3 => (0..random.usize(..4)).map(|_| any_value(random, depth - 1)).collect(),
        _ => any_map(random, depth - 1).into(),
    }
}

fn any_map(random: &mut fastrand::Rng, depth: usize) -> Map {
    (0..random.usize(..4)).map(|_| (any_text(random), any_value(random, depth))).collect()
}

#[test]
fn documents_are_printed_as_salt_prints_them() {
    for case in include_str!("../../../../tests/conformance/output/cases.jsonl").lines() {
        let case: Value = serde_json::from_str(case).unwrap();
        let (format, text) = (case["out"].as_str().unwrap(), case["text"].as_str().unwrap());
        assert_eq!(whole(&format!("--out={format}"), &case["data"]), format!("{text}\n"));
    }
}

#[test]
fn a_table_has_every_key_and_line_and_raw_is_pythons_notation() {
    let value = json!({"a": [{"mac_address": "x\ny", "up": true}, {"vlan": 7}], "b": true});
    let table = "a:
----------
    -----------------------------
    | Mac Address |  Up  | Vlan |
    -----------------------------
    |      x      | True |      |
    |      y      |      |      |
    -----------------------------
    |             |      |  7   |
    -----------------------------
b:
----------
    True
";
    assert_eq!(whole("--out=table", &value), table);
    let raw = "{'a': [{'mac_address': 'x\\ny', 'up': True}, {'vlan': 7}], 'b': True}\n";
    assert_eq!(whole("--out=raw", &value), raw);
    assert_eq!(whole("--out=quiet", &value), "");
}

#[test]
fn states_can_be_shown_on_one_line_or_left_out_and_cannot_forge_a_line() {
    let state = |number, result, changes| json!({"result": result, "changes": changes, "comment": "\x1b[2J", "__run_num__": number});
    let run = json!({"web": {
        "test_|-same_|-a_|-nop": state(0, json!(true), json!({})),
        "cmd_|-new_|-b\nFailed: 9_|-run": state(1, json!(true), json!({"pid": 1})),
        "test_|-bad_|-c_|-nop": state(2, json!(false), json!({})),
    }});
    let shown = |flags: &str| {
        let text = whole(&format!("--out=highstate {flags}"), &run);
        assert!(!text.contains(['\x1b']) && !text.contains("\nFailed: 9"), "{text}");
        assert!(text.contains("Succeeded: 2 (changed=1)\nFailed:    1\n"), "{text}");
        let lines = text.lines().filter(|line| line.contains(" ID: ") || line.contains(" - "));
        Vec::from_iter(lines.map(|line| line.trim().to_owned()))
    };
    let same = "Name: a - Function: test.nop - Result: Clean";
    let new = "Name: new - Function: cmd.run - Result: Changed";
    assert_eq!(shown("--state-output=changes"), [same, "ID: new", "ID: bad"]);
    assert_eq!(shown("--state-output=mixed_id --state-verbose=False"), [new, "ID: bad"]);
    assert_eq!(shown("--state-output=terse")[2], "Name: c - Function: test.nop - Result: Failed");
}

#[test]
fn json_and_yaml_round_trip_and_no_format_prints_control_characters() {
    let mut random = fastrand::Rng::with_seed(1);
    for flags in every_layout() {
        for _ in 0..150 {
            let value = any_value(&mut random, 3);
            let text = whole(&flags, &value);
            assert_eq!(terminal::sanitize_lines(&text), text, "{flags}");
            if flags.contains("json") {
                assert_eq!(serde_json::from_str::<Value>(&text).unwrap(), value, "{text}");
            } else if flags.contains("yaml") {
                assert_eq!(crate::yaml::load(&text), Ok(value), "{text}");
            }
        }
    }
}

#[test]
fn a_document_printed_in_pieces_equals_the_whole() {
    let mut random = fastrand::Rng::with_seed(2);
    for flags in every_layout() {
        for _ in 0..40 {
            let mut map = any_map(&mut random, 2);
            map.sort_keys();
            let pieces = printed(&flags, |printer| {
                printer.begin_map()?;
                map.iter().try_for_each(|(key, value)| printer.map_entry(key, value))?;
                printer.end_map()?;
                printer.begin_list()?;
                map.keys().try_for_each(|key| printer.list_text(key))?;
                printer.end_list()?;
                map.iter().try_for_each(|(key, value)| printer.entry(key, value))
            });
            let wholes = printed(&flags, |printer| {
                printer.print(&map.clone().into())?;
                printer.print(&map.keys().cloned().collect())?;
                map.iter().try_for_each(|(key, value)| printer.print(&json!({key: value})))
            });
            assert_eq!(pieces, wholes, "{flags}");
        }
    }
}

#[test]
fn flags_set_the_indent_the_colour_and_whether_a_file_is_replaced() {
    let value = json!({"a": [1, {"b": "c"}]});
    let text = |flags| whole(flags, &value);
    assert_eq!(text("--output json --out-indent -1"), "{\"a\": [1, {\"b\": \"c\"}]}\n");
    assert_eq!(text("--out=yaml --out-indent=-1 --out-file-append"), "old\n{a: [1, {b: c}]}\n");
    assert_eq!(text("--out=yaml --out-indent=4"), "a:\n- 1\n-   b: c\n");
    let coloured =
        "\x1b[0;36ma\x1b[0;0m:\n    \x1b[0;1;33m- 1\x1b[0;0m\n    \x1b[0;32m|_\x1b[0;0m\n";
    assert!(text("--force-color").starts_with(coloured));
    assert_eq!(text("--force-color --no-color"), text(""));
}

#[test]
fn a_failed_write_names_the_destination_and_keeps_its_kind() {
    let layout = Format::Json.layout(None, false, OutputSettings::default());
    let (writer, reader) = std::os::unix::net::UnixStream::pair().unwrap();
    reader.shutdown(std::net::Shutdown::Both).unwrap();
    let error = Printer::new(writer, "x".into(), None, layout).print(&json!(1)).unwrap_err();
    assert_eq!(error.kind(), io::ErrorKind::BrokenPipe);
    assert!(error.to_string().starts_with("cannot write to x: "), "{error}");
}
