use std::fs;
use std::io::Read;
use std::path::Path;

use brine_wire::types::packed::Reader;
use brine_wire::value::{Value, json};
use brine_wire::{Chunker, Scope};

use super::*;
use crate::resources::readers::id_field::IdField;

fn parse_options(id_field: &str) -> ParseOptions {
    ParseOptions { id_field: IdField::new(id_field), ..ParseOptions::default() }
}

fn source(kind: Kind) -> Source {
    Source {
        definition: Default::default(),
        kind,
        per_host: false,
        refresh_interval: None,
        driver: None,
    }
}

fn file(path: &Path) -> Source {
    source(Kind::File(path.into(), parse_options("id")))
}

fn script(script: &str, dir: &Path, timeout: Duration) -> Source {
    let arguments = vec!["-c".into(), script.into()];
    let command = Command { program: "sh".into(), arguments, dir: dir.into(), timeout };
    source(Kind::Command(command, parse_options("id")))
}

fn minion() -> MinionId {
    "edge".parse().unwrap()
}

/// Returns each record's id and grains, validated as in a registration, or the error.
pub(super) fn read_all(source: &Source) -> Result<Value, String> {
    let mut chunker = Chunker::new(&Scope { minion: minion(), rtype: "vm".parse().unwrap() }, 100);
    let mut records = brine_wire::value::Map::new();
    let result = source.read(&minion(), &mut |record, _| {
        chunker.push(record).map_err(SinkError::Record)?;
        records.insert(record.id, Reader::new(record.packed).value().unwrap());
        Ok(())
    });
    result.map(|()| records.into()).map_err(|error| error.kind.to_string())
}

/// Returns one byte per read, like a slow pipe.
struct Trickle<'a>(&'a [u8]);

impl Read for Trickle<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> std::io::Result<usize> {
        self.0.read(&mut buffer[..1])
    }
}

/// Writes a file and waits until it has no writer. A child that another test is spawning briefly
/// inherits this process's descriptors.
pub(super) fn write_file(path: &Path, bytes: impl AsRef<[u8]>) {
    fs::write(path, bytes).unwrap();
    while file(path).has_open_writer() {
        std::thread::yield_now();
    }
}

/// Reads `bytes` as a file. Also checks that a small valid file gives the same result when read one
/// byte at a time.
pub(in crate::resources) fn read(name: &str, bytes: impl AsRef<[u8]>) -> Result<Value, String> {
    let (dir, bytes) = (tempfile::tempdir().unwrap(), bytes.as_ref());
    let path = dir.path().join(name);
    write_file(&path, bytes);
    let whole = read_all(&file(&path))?;
    if bytes.len() < 1000 {
        let mut cut = brine_wire::value::Map::new();
        let emit: &mut Emit<'_> = &mut |id, packed, _| {
            cut.insert(id, Reader::new(packed).value().unwrap());
            Ok(())
        };
        parse_options("id").read(&mut Trickle(bytes), Some(&path), emit).unwrap();
        assert_eq!(Value::Object(cut), whole);
    }
    Ok(whole)
}

#[track_caller]
pub(in crate::resources) fn assert_refused(result: Result<Value, String>, start: &str) {
    assert!(result.as_ref().is_err_and(|why| why.starts_with(start)), "{result:?}, not {start:?}");
}

fn run(text: &str) -> Result<Value, String> {
    read_all(&script(text, Path::new("/"), Duration::from_secs(60)))
}

/// Waits until the process whose id is in the file `pid` has died.
fn wait_for_exit(dir: &Path) {
    let stat = format!("/proc/{}/stat", fs::read_to_string(dir.join("pid")).unwrap().trim());
    let deadline = std::time::Instant::now() + Duration::from_secs(30);
    while fs::read_to_string(&stat).is_ok_and(|stat| !stat.contains(") Z ")) {
        assert!(std::time::Instant::now() < deadline, "the process lives on");
        std::thread::sleep(Duration::from_millis(5));
    }
}

#[test]
fn every_encoding_and_line_end_reads_the_same() {
    let expected = json!({"a": {"city": "Zürich 🏔"}, "7": {"city": "東京"}});
    let table = "id,city\na,Zürich 🏔\n7,東京\n";
    let lines = "{\"id\":\"a\",\"city\":\"Zürich 🏔\"}\n{\"id\":7,\"city\":\"東京\"}\n";
    for clean in [table, lines] {
        for (mark, end) in [("", "\n"), ("\u{feff}", "\r\n"), ("", "\r"), ("\u{feff}", "\r\r\n \n")]
        {
            let text = format!("{mark}{}", clean.replace('\n', end));
            let utf16 = |bytes: fn(u16) -> [u8; 2]| {
                format!("\u{feff}{text}").encode_utf16().flat_map(bytes).collect()
            };
            let cut = text.trim_end().into();
            for bytes in
                [text.clone().into_bytes(), cut, utf16(u16::to_le_bytes), utf16(u16::to_be_bytes)]
            {
                assert_eq!(read("vms", &bytes).as_ref(), Ok(&expected), "{bytes:?}");
            }
        }
    }
}

#[test]
fn any_number_of_byte_order_marks_is_ignored() {
    assert_eq!(read("vms", "\u{feff}".repeat(3) + "[{\"id\": 1}]"), Ok(json!({"1": {}})));
}

#[test]
fn the_rest_of_a_title_with_a_stray_quote_is_no_header() {
    assert_eq!(read("vms", "sep=;\n\"Our\" list;id;b\nid;a\n1;x\n"), Ok(json!({"1": {"a": "x"}})));
}

#[test]
fn a_title_with_commas_is_distinguished_from_a_header() {
    for title in ["VMs, May 2026\n", "May,2026,by,Bob\n\n", "# May,2026\n"] {
        assert_eq!(
            read("vms.csv", format!("{title}id,site\nvm1,oslo\n")),
            Ok(json!({"vm1": {"site": "oslo"}}))
        );
    }
    let ambiguous = read("vms.csv", "name,country\nbali,ID\noslo,NO\n").unwrap_err();
    assert!(ambiguous.ends_with("if line 2 is the header, begin line 1 with #"), "{ambiguous}");
}

#[test]
fn output_of_a_background_process_is_read_to_its_end() {
    assert_eq!(run("echo id; echo a; (sleep 1.2; echo b) &"), Ok(json!({"a": {}, "b": {}})));
}

#[test]
fn binary_and_misencoded_input_is_identified() {
    assert_refused(read("vms.csv", b"id,site\nvm1,oslo\nvm2,lo\0\0\0"), "line 3: it holds a NUL");
    assert_refused(read("vms.csv", b"\x1f\x8b...."), "it is compressed with gzip");
    for bytes in [&b"i\0d\0\n\0"[..], b"\0{\0}"] {
        assert_refused(read("vms", bytes), "it is not text, or UTF-16 without a byte order mark");
    }
    assert_refused(
        read("vms.csv", b"\xff\xfei\0d\0\n\0\x00\xd8a\0"),
        "line 2: the text is not valid UTF-16",
    );
    assert_refused(
        read("vms.csv", b"id,city\r\na,Z\xfcrich\r\n"),
        "line 2: cell 2 is not valid UTF-8",
    );
    assert_refused(read("vms", b"\n{\"id\":\"Z\xfcrich\"}"), "line 2: the text at line 2, column");
}

#[test]
fn an_inventory_is_empty_only_when_it_says_so() {
    for text in ["[]", " [\n]\n", "id,env", "id\n\n"] {
        assert_eq!(read("vms", text), Ok(json!({})));
    }
    for text in ["", "\u{feff}", " \r\n\n"] {
        assert_refused(read("vms.jsonl", text), "it is empty");
    }
    assert_eq!(run("echo []"), Ok(json!({})));
    assert_refused(run("echo"), "it printed nothing");
}

#[test]
fn a_path_that_is_not_a_regular_file_is_refused_immediately() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("vms");
    let error = file(&path).read(&minion(), &mut |_, _| Ok(())).unwrap_err();
    assert_eq!(error.to_string(), format!("file {}: it does not exist", path.display()));
    nix::unistd::mkfifo(&path, nix::sys::stat::Mode::S_IRWXU).unwrap();
    assert_refused(read_all(&file(&path)), "it is not a regular file");
    assert_refused(read_all(&file(dir.path())), "it is a directory");
}

#[test]
fn an_endless_record_is_refused_at_the_limit() {
    let too_long = "line 2: the record has more than 4 MiB";
    let unclosed = "line 2: the quote that opens cell 1 is never closed";
    for (start, filler, why) in [
        ("\n{\"id\":\"", b'x', too_long),
        ("id\n", b'x', too_long),
        ("id\n\"", b'\n', unclosed),
        ("id\n", b',', "line 2: the row has more"),
    ] {
        let mut endless = start.as_bytes().chain(std::io::repeat(filler));
        let error =
            parse_options("id").read(&mut endless, None, &mut |_, _, _| Ok(())).unwrap_err();
        assert_refused(Err(error.to_string()), why);
    }
    assert_refused(read("vms", "x".repeat(2 << 20)), "line 1: the line has more than 1 MiB");
    let large = format!("id,note\na,{}", "x".repeat(1 << 20));
    assert_refused(read("vms", large), "line 2: id \"a\": the record has 1048587 bytes");
}

#[test]
fn damaged_input_is_read_or_refused_without_a_panic() {
    let samples =
        ["sep=;\n\"T\"\nID;a\n1;\"x\"\"\n\"\n", "[{\"ID\":1,\"a\":[-1.5e3,{\"b\":\"\\u00e9\"}]}]"];
    let mut random = fastrand::Rng::with_seed(1);
    for _ in 0..2000 {
        let mut bytes = random.choice(samples).unwrap().as_bytes().to_vec();
        for _ in 0..random.usize(1..4) {
            let at = random.usize(..bytes.len());
            bytes[at] = *random.choice(b"\0\t\n\r \",;:[]{}\\-1e\xef\xff").unwrap();
        }
        let _ = parse_options("id").read(&mut &bytes[..], None, &mut |_, packed, _| {
            assert_ne!(packed::check(packed), Err(packed::PackedError::Malformed), "{bytes:?}");
            Ok(())
        });
    }
}

#[test]
fn a_file_that_changes_during_a_read_says_so_whatever_it_held() {
    let dir = tempfile::tempdir().unwrap();
    let path = dir.path().join("vms");
    let (source, missing) = (file(&path), file(&path).fingerprint());
    for text in ["{\"id\":1}\n", "{\"id\":1}\n{\"id\""] {
        write_file(&path, text);
        let before = source.fingerprint();
        assert!(before != missing && before == source.fingerprint());
        let rewrite = || fs::write(&path, "[]").map_err(|error| SinkError::Other(error.into()));
        assert!(source.read(&minion(), &mut |_, _| rewrite()).unwrap_err().is_changed());
        assert_ne!(source.fingerprint(), before);
    }
}

#[test]
fn per_host_prefixes_a_non_empty_id_with_the_minion_id() {
    let hosted = |text| Source { per_host: true, ..script(text, Path::new("/"), Duration::MAX) };
    assert_eq!(read_all(&hosted("echo id,v; echo bash,5")), Ok(json!({"edge/bash": {"v": "5"}})));
    assert_refused(
        read_all(&hosted("echo id,v; echo ,5")),
        "line 2: the id is not valid: it is empty",
    );
}

#[test]
fn dummies_are_numbered_from_one() {
    let grains = json!({"dummy_grain_1": "one", "dummy_grain_2": "two", "dummy_grain_3": "three"});
    let dummies = read_all(&source(Kind::Dummy { count: 2, prefix: "a-".into() }));
    assert_eq!(dummies, Ok(json!({"a-dummy-0000001": grains, "a-dummy-0000002": grains})));
}

#[test]
fn command_output_is_streamed() {
    let dir = tempfile::tempdir().unwrap();
    let text = r#"cat; echo '{"id":1}'; until [ -e seen ]; do sleep 0.01; done; echo '{"id":2}'"#;
    let mut line_numbers = Vec::new();
    let result =
        script(text, dir.path(), Duration::from_secs(60)).read(&minion(), &mut |_, line_number| {
            line_numbers.push(line_number);
            fs::write(dir.path().join("seen"), "").map_err(|error| SinkError::Other(error.into()))
        });
    result.unwrap();
    assert_eq!(line_numbers, [Location::line(1), Location::line(2)]);
}

#[test]
fn a_command_that_fails_says_why_whatever_it_printed() {
    let failed = r#"it exited with status 3; its standard error ends with "no \u{1b}[31mtoken""#;
    for output in [r#"{"id":1}\n"#, r#"{"id":1}\n{"i"#, r#"{"error":1}\n"#, ""] {
        let text = format!(r"printf '{output}'; printf 'no \033[31mtoken\n' >&2; exit 3");
        assert_eq!(run(&text), Err(failed.into()));
    }
    assert_refused(run("echo id; echo a; kill -9 $$"), "it was killed by SIGKILL");
    assert_refused(run("echo id,a; echo 1"), "line 2: the header has 2 cells");
    let noisy = run("seq 200000 >&2; exit 1").unwrap_err();
    assert!(noisy.len() < 2000 && noisy.ends_with("200000\""), "{noisy}");
}

#[test]
fn a_command_that_runs_too_long_is_stopped() {
    let slow = script("exec >&-; sleep 600", Path::new("/"), Duration::from_millis(50));
    assert_refused(read_all(&slow), "it was stopped after 0.05 s; `timeout` raises");
}

#[test]
fn nothing_that_a_command_started_outlives_the_read() {
    let dir = tempfile::tempdir().unwrap();
    let start = "sleep 600 >&2 & echo $! > pid; echo id; echo abc";
    let waits = script(&format!("{start}; wait"), dir.path(), Duration::MAX);
    let error =
        waits.read(&minion(), &mut |_, _| Err(SinkError::Other(anyhow::anyhow!("disk full"))));
    assert!(error.unwrap_err().to_string().ends_with("wait\": disk full"));
    wait_for_exit(dir.path());

    assert_eq!(read_all(&script(start, dir.path(), Duration::MAX)), Ok(json!({"abc": {}})));
    wait_for_exit(dir.path());

    let holds_output =
        script("sleep 600 & echo $! > pid; echo id", dir.path(), Duration::from_secs(1));
    assert!(read_all(&holds_output).unwrap_err().contains("still held its output open"));
    wait_for_exit(dir.path());
}
