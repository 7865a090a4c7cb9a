//! Fuzz tests for the conversions, which run here without a child process.

use std::io::{Cursor, Read, Write};

use brine_fuzz::Mutator;
use serde::de::IgnoredAny;
use zip::write::SimpleFileOptions;
use zip::{CompressionMethod, ZipArchive, ZipWriter};

use crate::{Request, SheetRow};

fn convert(request: &Request, input: &[u8]) -> Option<String> {
    let mut output = Vec::new();
    request.unpacked_size(input).and_then(|_| request.convert(input, &mut output)).ok()?;
    Some(String::from_utf8_lossy(&output).into_owned())
}

#[test]
fn yaml_becomes_valid_json() {
    let corpus = [
        "- {id: 007, a: [1.10, -2, 1.5, 1.0e+300, yes, true, ~]}\n- id: b\n  t: |\n    x\n",
        "a: &a {n: 0x1f, m: .inf}\nb:\n  <<: *a\n1.5:\n",
        "%YAML 1.1\n---\nid: a\n...\n---\nid: !!int '7'\nf: !!float 1\n--- # c\n",
    ];
    let syntax = "--- ... - : , { } [ ] # &a *a << ! !!int !!bool 0 -0 -0.0 .5 1e5 + _ ' \"";
    Mutator::new(corpus, syntax).run(3000, |bytes, _| {
        let output = convert(&Request::Yaml { id_keys: vec!["id".into()] }, bytes);
        for line in output.iter().flat_map(|output| output.lines()) {
            serde_json::from_str::<IgnoredAny>(line).unwrap();
        }
    });
}

#[test]
fn an_expression_gives_only_objects() {
    let corpus = [".a[] | select(.n > 1) | {id: .n} + .m", "[.a[]?.m // {}] | map(del(.k))"];
    let input = br#"{"a": [{"n": 2, "m": {"k": "v"}}, {"n": 1}]}"#;
    Mutator::new(corpus, ". [] ? | // , ( ) \" .a .m halt env $x").run_on_text(200, |text, _| {
        let request = Request::Select { expression: text.to_owned(), is_yaml: false };
        for record in convert(&request, input).iter().flat_map(|it| it.lines().skip(1).step_by(2)) {
            assert!(record.starts_with('{'), "{record}");
        }
    });
}

#[test]
fn a_damaged_sheet_gives_ascending_rows_or_an_error() {
    let samples = concat!(env!("CARGO_MANIFEST_DIR"), "/../../tests/e2e/samples");
    for (name, part) in [("assets.xlsx", "xl/worksheets/sheet1.xml"), ("assets.ods", "content.xml")]
    {
        let book = std::fs::read(format!("{samples}/{name}")).unwrap();
        let (mut archive, mut xml) = (ZipArchive::new(Cursor::new(book)).unwrap(), String::new());
        archive.by_name(part).unwrap().read_to_string(&mut xml).unwrap();
        Mutator::new([xml.as_str()], "0 9 -1 A ZZ e9 NaN \" < > /").run(150, |bytes, _| {
            let mut writer = ZipWriter::new(Cursor::new(Vec::new()));
            let options =
                SimpleFileOptions::default().compression_method(CompressionMethod::Stored);
            writer.start_file(part, options).unwrap();
            writer.write_all(bytes).unwrap();
            let skipped = archive.index_for_name(part);
            for index in (0..archive.len()).filter(|&index| Some(index) != skipped) {
                writer.raw_copy_file(archive.by_index_raw(index).unwrap()).unwrap();
            }
            let request = Request::Workbook { sheet: Some("Servers".into()) };
            let output = convert(&request, writer.finish().unwrap().get_ref()).unwrap_or_default();
            let rows = output.lines().map(|line| serde_json::from_str::<SheetRow>(line).unwrap().0);
            assert!(rows.is_sorted());
        });
    }
}
