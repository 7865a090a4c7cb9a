//! Workbooks. LibreOffice saved `assets.*`, and openpyxl wrote `uncalculated.xlsx`.

use std::fs;

use serde_json::json;

use super::{Host, sample};

#[test]
fn both_kinds_of_workbook_read_as_they_are_shown() {
    let host = Host::new();
    let expected = json!({
        "web1": {"site": "oslo", "mem": 16, "load": 0.3, "zip": "00150", "tag": "007", "managed": true,
                 "bought": "2024-02-29", "window": "13:30:00", "double": 32},
        "1001": {"site": "oslo", "mem": 8, "load": 1.5, "zip": 12345, "tag": "Zürich", "managed": false,
                 "bought": "2026-05-01T08:15:30", "window": "36:00:00", "double": "#DIV/0!"},
        "db1": {"site": "bergen", "mem": "", "load": "", "zip": "", "tag": "", "managed": "",
                "bought": "", "window": "", "double": ""},
    });
    for name in ["assets.xlsx", "assets.ods"] {
        let source = format!("file: {:?}\nid_field: name", sample(name));
        let sheet = |name| format!("{source}\nsheet: {name}");
        assert_eq!(host.read(&host.follow_advice(&source)), expected, "{name}");
        assert_eq!(host.read(&sheet("header")), json!({}));
        for (name, why) in [
            ("Severs", "did you mean `Servers`?"),
            ("Repeated", r#"row 1: two columns are named "a""#),
            ("Unnamed", "cell B2 has a value, but its column has no name"),
            ("Total", "row 3: this row looks like a total"),
            ("Section", "cell A2 is merged"),
            ("Error", "cell A2 holds an error"),
            ("Twice", "at row 2 and at row 4"),
            ("Empty", "is empty"),
        ] {
            host.refuse(&sheet(name), why);
        }
    }
}

#[test]
fn a_workbook_that_cannot_be_read_says_why() {
    let host = Host::new();
    let book = fs::read(sample("assets.xlsx")).unwrap();
    // The unpacked size is 24 bytes into an entry of the archive's directory.
    let (mut bomb, entry) = (book.clone(), memchr::memmem::rfind(&book, b"PK\x01\x02").unwrap());
    bomb[entry + 24..][..4].copy_from_slice(&(1_u32 << 30).to_le_bytes());
    let container = b"\xd0\xcf\x11\xe0".to_vec();
    let stream = "EncryptedPackage".encode_utf16().flat_map(u16::to_le_bytes);
    for (bytes, why) in [
        (fs::read(sample("uncalculated.xlsx")).unwrap(), "cell B2 has a formula without a saved"),
        (book[..book.len() / 2].to_vec(), "damaged or half written"),
        (bomb, "it unpacks to more than 256 MiB"),
        (container.iter().copied().chain(stream).collect(), "protected by a password"),
        (container, "(.xls); save it as .xlsx"),
    ] {
        host.0.write("a.xlsx", bytes);
        host.refuse("file: a.xlsx\nid_field: name", why);
    }
}
