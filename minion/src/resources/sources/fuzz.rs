//! Fuzz tests for the source parsers.

use std::io::Read;

use brine_fuzz::Mutator;
use brine_wire::types::packed::{self, PackedError, Reader};
use brine_wire::value::{Value, json};
use fastrand::Rng;

use crate::resources::readers::expression::Expression;
use crate::resources::readers::id_field::IdField;
use crate::resources::readers::records::{Format, ParseOptions};
use crate::resources::readers::roster::Roster;

const JSON: [&str; 3] = [
    "{\"id\": \"a\", \"n\": [-1.5e3, 18446744073709551615, true]}\n{\"ID\": 7, \"m\": {\"b\": null}}\n",
    "[{\"id\": \"\\u00e9\\ud83d\\ude00\", \"t\": \"Zürich\\n\"},\r\n {\"id\": 1.10}]",
    "\u{feff}[]\n\u{feff}[{\"a\": {}, \"id\": \"b\"}]",
];
const TABLES: [&str; 5] = [
    "id,env,size\n007,prod,1.50\nb,,2\n",
    "sep=;\n\"T\"\nID;a\r\n1;\"x\"\"\n\"\r\n;\r\n",
    "VMs, May\n\n# note\nid\tnote\na\t\"big\" disk\nb\t\"x\ty\"\n",
    "| id | env |\n|---|:--|\n| a | 東京 |\n",
    "id\na\nb",
];
const SYNTAX: &[u8] =
    b"{ } [ ] , ; | : \"\" # id \"id\": ID Total sep= -- null NaN -0 1e .5 \\u \\ud83d \
    \xef \xef\xbb \xff\xfe \xfe\xff \xc3";

/// Returns a few bytes per read, like a slow pipe.
struct ShortReads<'a>(&'a [u8], &'a mut Rng);

impl Read for ShortReads<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        let len = buffer.len().min(self.1.usize(1..8) + self.0.len() / 64);
        self.0.read(&mut buffer[..len])
    }
}

/// Each record's line, id and grains, or `None` if the input is refused.
fn read(input: impl Read) -> Option<Vec<(u64, String, Value)>> {
    read_with(&ParseOptions::default(), input)
}

fn read_with(options: &ParseOptions, mut input: impl Read) -> Option<Vec<(u64, String, Value)>> {
    let mut records = Vec::new();
    let outcome = options.read(&mut input, None, &mut |id, packed, location| {
        assert_ne!(packed::check(packed), Err(PackedError::Malformed));
        records.push((location.number, id.to_owned(), Reader::new(packed).value().unwrap()));
        Ok(())
    });
    outcome.ok().map(|_| records)
}

#[test]
fn an_inventory_reads_the_same_however_it_is_split_or_encoded() {
    Mutator::new(JSON.into_iter().chain(TABLES), SYNTAX).run(4000, |bytes, random| {
        let (whole, split) = (read(bytes), read(ShortReads(bytes, random)));
        assert_eq!(split, whole);
        if let Ok(text) = str::from_utf8(bytes) {
            let order = if random.bool() { u16::to_le_bytes } else { u16::to_be_bytes };
            let marked = Vec::from_iter(format!("\u{feff}{text}").encode_utf16().flat_map(order));
            assert_eq!(read(ShortReads(&marked, random)), whole);
        }
    });
}

#[test]
fn json_that_is_read_loses_no_record() {
    Mutator::new(JSON, SYNTAX).run(3000, |bytes, _| {
        let values = serde_json::Deserializer::from_slice(bytes).into_iter::<Value>();
        let Some((values, records)) = values.collect::<Result<Vec<_>, _>>().ok().zip(read(bytes))
        else {
            return;
        };
        if bytes.starts_with(b"{") || bytes.starts_with(b"[") {
            let count = values.iter().map(|value| value.as_array().map_or(1, Vec::len));
            assert_eq!(records.len(), count.sum::<usize>());
        }
    });
}

#[test]
fn a_path_selects_the_same_records_however_the_text_is_split() {
    let corpus = [
        r#"{"x": ["a\"\\", -1.5e3, {"b": null}], "a": [{"b c": [{"m": {"id": 1}, "id": "p"}]}], "z": true}"#,
        r#"{"a": [{"b c": []}, {"b c": [{"id": "q", "m": [{"Key": "id", "Value": 2}]}]}]} {"a": []}"#,
    ];
    let options = ParseOptions {
        format: Some(Format::Json),
        id_field: IdField::joined(&["id".into(), "m:id".into()]).unwrap(),
        select: Some(Expression::new(r#".a[]."b c"[]"#)),
        ..ParseOptions::default()
    };
    Mutator::new(corpus, SYNTAX).run(4000, |bytes, random| {
        let whole = read_with(&options, bytes);
        assert_eq!(read_with(&options, ShortReads(bytes, random)), whole);
        // Without `select`, the error looks for a path to suggest.
        read(bytes);
        let documents = serde_json::Deserializer::from_slice(bytes).into_iter();
        let documents: Result<Vec<serde_json::Value>, _> = documents.collect();
        if let Some((documents, records)) = documents.ok().zip(whole) {
            let lists = documents.iter().map(|document| document["a"].as_array());
            let groups = lists.flatten().flatten().filter_map(|group| group["b c"].as_array());
            assert!(records.len() >= groups.flatten().filter(|it| it.is_object()).count());
        }
    });
}

#[test]
fn any_text_in_a_quoted_cell_stays_in_it() {
    Mutator::new(TABLES, SYNTAX).run_on_text(2000, |text, random| {
        let (text, delimiter) =
            (text.replace('\0', ""), random.choice([',', ';', '\t', '|']).unwrap());
        let cell = text.replace('"', "\"\"");
        let table = format!("id{delimiter}note\na{delimiter}\"{cell}\"\nb{delimiter}\n");
        let next = 3 + text.replace("\r\n", "\n").matches(['\r', '\n']).count() as u64;
        let expected =
            [(2, "a".into(), json!({"note": text})), (next, "b".into(), json!({"note": ""}))];
        assert_eq!(read(table.as_bytes()), Some(expected.into()));
    });
}

#[test]
fn nothing_in_a_roster_becomes_a_flag_or_a_second_option_of_ssh() {
    let corpus = [
        "a: 10.0.0.7\nb:\nc: {host: '[fe80::1%eth0]', port: '22', passwd: 0123, priv: a%b, timeout: 1.5}",
        "a: &a\n  user: www\n  sudo: true\n  sudo_user: db\n  grains: {r: [1]}\nb:\n  <<: *a\n",
        "a:\n  host: \"b\"\n  priv: \"~/k\"\n  ssh_options: [\"ProxyJump=c\", \"ConnectTimeout 5\"]\n",
    ];
    let roster = Roster::new("/etc/brine/roster".into());
    let syntax = r"- -o = : , { } [ ] % $( ; \n \0 \r *a host: user: timeout: .inf 1.0e+300";
    Mutator::new(corpus, syntax).run_on_text(2000, |text, _| {
        for host in roster.parse(text).iter().flat_map(|hosts| hosts.values()) {
            for word in host.sudo.iter().chain([&host.address]) {
                assert!(word.chars().all(|c| c.is_ascii_alphanumeric() || "._-@:%".contains(c)));
                assert!(!word.is_empty() && !word.starts_with('-'));
            }
            assert!(!host.options.concat().contains(['\n', '\r', '\0']));
        }
    });
}
