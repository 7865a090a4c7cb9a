//! `pkgrepo.*`

use std::fs;

use brine_harness::Sandbox;
use serde_json::json;

use super::{Host, LIST, serve, with_repository, with_source};

const MAIN: &str = "/etc/apt/sources.list";
const STANZAS: &str = "/etc/apt/sources.list.d/other.sources";

/// A state that does not refresh the package lists. `rest` has extra arguments.
fn offline(line: &str, rest: &str) -> String {
    format!("pkgrepo.managed name: '{line}', refresh: false, {rest}")
}

fn in_own_file(line: &str) -> String {
    offline(line, &format!("file: {LIST}"))
}

/// Asserts that the state converges, that apt can read the sources, and that the file holds
/// `expected`.
#[track_caller]
fn assert_converges_to(host: &Host, state: &str, path: &str, expected: &[u8]) {
    // The test mode of `absent` lists no changes.
    let changes = match state.starts_with("pkgrepo.absent") {
        true => json!({"repo": state.split('\'').nth(1)}),
        false => host.apply(state, true)["changes"].take(),
    };
    host.assert_converges(state, changes, "apt-get update --print-uris");
    assert_file_content(host, path, expected);
}

#[track_caller]
fn assert_file_content(host: &Host, path: &str, expected: &[u8]) {
    let found = fs::read(host.path(path)).unwrap_or_default();
    assert_eq!(found.escape_ascii().to_string(), expected.escape_ascii().to_string());
}

#[test]
fn a_repository_is_added_with_its_key_changed_and_removed() {
    let Some(host) = with_repository(Sandbox::new()) else { return };
    let mut web = serve(&host, "/tmp/web", "key.gpg");

    let managed = |options: &str, rest: &str| {
        format!("pkgrepo.managed name: 'deb {options} file:/tmp/repo ./', file: {LIST}, {rest}")
    };
    let absent = "pkgrepo.absent name: 'deb file:/tmp/repo/ ./'";
    assert_eq!(host.assert_fails(&managed("", ""), "is not signed")["changes"], json!({}));
    let added = json!({"repo": "deb file:/tmp/repo ./"});
    host.assert_converges(&managed("", "refresh: false"), added, &format!("[ -s {LIST} ]"));
    host.assert_converges(
        absent,
        json!({"repo": "deb file:/tmp/repo/ ./"}),
        &format!("[ ! -e {LIST} ]"),
    );

    host.write(LIST, "# Kept.\n");
    let server =
        format!("keyserver: 'hkp://127.0.0.1:8000', keyid: '{}'", host.sh("cat /tmp/keyid"));
    for (keyring, key) in [
        ("a.gpg", "key_url: 'salt://key.asc', aptkey: false"),
        ("b.asc", "key_url: 'http://127.0.0.1:8000/key.gpg'"),
        ("c.gpg", &format!("{server}, key_url: /unused")),
    ] {
        let options = format!("[signed-by=/etc/apt/keyrings/{keyring}]");
        let proof =
            format!("apt-cache show alpha; rm /var/lib/apt/lists/_*; [ $(wc -l < {LIST}) = 2 ]");
        let changes = json!({"key": format!("/etc/apt/keyrings/{keyring}")});
        host.assert_converges(&managed(&options, key), changes, &proof);
    }
    let line = |new: &str| json!({"line": {"new": new}});
    let trusted = managed("", &format!("key_text: {}", json!(host.sh("cat /tmp/salt/key.asc"))));
    host.assert_converges(&trusted, line("deb file:/tmp/repo ./"), "apt-cache show alpha");
    let off = line("# deb file:/tmp/repo ./");
    host.assert_converges(&managed("", "disabled: true"), off, &format!("grep Kept {LIST}"));
    host.sh(&format!("echo deb file:/tmp/old ./ >> {LIST}"));
    let alone = format!(r#"[ "$(cat {LIST})" = 'deb file:/tmp/repo ./' ]"#);
    host.assert_converges(&managed("", "clean_file: true"), line("deb file:/tmp/repo ./"), &alone);

    let lenient = managed("", "comments: ['# Ours'], enabled: 1, human_name: x, refresh: false");
    let done = host.assert_converges(&lenient, line("deb file:/tmp/repo ./ # # Ours"), "true");
    assert!(done["warnings"].to_string().contains("human_name"), "{done:#}");

    let stanza = "Types: deb\nURIs: file:/tmp/other\nSuites: stable\nComponents: main contrib\n";
    host.write("/etc/apt/sources.list.d/other.sources", stanza);
    host.assert_unchanged("pkgrepo.managed name: 'deb file:/tmp/other stable main'");
    let keyed =
        "Types: deb\nURIs: file:/tmp/keyed\nSuites: x\nComponents: main\nSigned-By: /k.gpg\n";
    host.write("/etc/apt/sources.list.d/keyed.sources", keyed);
    host.assert_unchanged("pkgrepo.managed name: 'deb [signed-by=/k.gpg] file:/tmp/keyed x main'");
    let of_arch = |arch| {
        format!("pkgrepo.managed name: 'deb [arch={arch}] file:/tmp/d x main', refresh: false")
    };
    ["amd64", "i386"].into_iter().for_each(|arch| drop(host.apply(&of_arch(arch), false)));
    host.assert_unchanged(&of_arch("amd64"));
    host.assert_all_fail(&[
        (
            "pkgrepo.managed name: 'deb [signed-by=/other.gpg] file:/tmp/keyed x main'",
            "keyed.sources",
        ),
        ("pkgrepo.absent name: 'deb file:/tmp/other stable main'", "other.sources"),
        (r#"pkgrepo.managed name: "deb file:/a ./\ndeb file:/b ./""#, "one line"),
        (r#"pkgrepo.managed name: 'deb file:/a b c', comps: "c\ndeb file:/b ./""#, "`comps`"),
        ("pkgrepo.managed name: 'deb file:/a stable'", "needs a component"),
        ("pkgrepo.managed name: 'deb file:/a ./', key_text: nonsense", "not a public OpenPGP key"),
        (&managed("", "keyserver: 'hkp://127.0.0.1:8000', keyid: DEADBEEF"), "sent no key"),
        ("pkgrepo.managed name: a, baseurl: 'file:///a'", "must begin with `deb`"),
        (&managed("", "consolidate: true"), "`consolidate`"),
    ]);
    drop(host);
    web.wait().unwrap();
}

#[test]
fn an_entry_with_further_components_keeps_them() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let stock = "deb file:/u jammy main restricted universe\ndeb file:///u/ jammy  multiverse\n";
    host.write(MAIN, stock);
    let own = host.sh("dpkg --print-architecture");
    for rest in [format!("file: {LIST}"), format!("file: {MAIN}"), String::new()] {
        host.assert_unchanged(&offline("deb file:/u jammy universe", &rest));
        host.assert_unchanged(&offline("deb file:/u jammy multiverse main", &rest));
        host.assert_unchanged(&offline(&format!("deb [arch={own}] file:/u jammy main"), &rest));
    }
    assert_converges_to(
        &host,
        &in_own_file("deb file:/u jammy universe a b"),
        LIST,
        b"deb file:/u jammy a b\n",
    );
    // The state's own file follows the state.
    assert_converges_to(&host, &in_own_file("deb file:/u jammy a"), LIST, b"deb file:/u jammy a\n");
    let both = b"deb file:/u jammy a\ndeb [arch=m68k] file:/u jammy multiverse\n";
    assert_converges_to(
        &host,
        &in_own_file("deb [arch=m68k] file:/u jammy multiverse"),
        LIST,
        both,
    );
    host.sh("dpkg --add-architecture sh4");
    host.assert_unchanged(&offline("deb [arch=sh4] file:/u jammy multiverse", ""));
    assert_file_content(&host, MAIN, stock.as_bytes());

    let off = offline("deb file:/u jammy universe", &format!("file: {LIST}, disabled: true"));
    assert_converges_to(
        &host,
        &off,
        MAIN,
        b"deb file:/u jammy main restricted\ndeb file:///u/ jammy  multiverse\n",
    );
    host.write(MAIN, "deb [arch=m68k,sh4] file:/u jammy x y\n");
    let rest = b"deb [arch=m68k,sh4] file:/u jammy x\ndeb [arch=sh4] file:/u jammy y\n";
    assert_converges_to(
        &host,
        "pkgrepo.absent name: 'deb [arch=m68k] file:/u jammy y'",
        MAIN,
        rest,
    );
    let discs = "deb cdrom:[Disc 1 of 2]/ x main\ndeb cdrom:[Disc 1 of 3]/ x main\n";
    host.write(MAIN, discs);
    let absent = "pkgrepo.absent name: 'deb cdrom:[Disc 1 of 2]/ x main'";
    assert_converges_to(&host, absent, MAIN, b"deb cdrom:[Disc 1 of 3]/ x main\n");
}

#[test]
fn sources_that_apt_would_refuse_are_not_written() {
    let Some(host) = with_repository(Sandbox::new()) else { return };
    host.write(MAIN, "deb [signed-by=/a.gpg] file:/u x main contrib\n");
    host.write(
        STANZAS,
        "Types: deb\nURIs: file:/s\nSuites: x\nComponents: main\nSigned-By: /a.gpg\n",
    );
    let keyed = format!("file: {LIST}, key_url: 'salt://key.asc'");
    let table = [
        (offline("deb [signed-by=/etc/new/b.gpg] file:/u x other", &keyed), "Signed-By"),
        (in_own_file("deb [signed-by=/b.gpg] file:/u x main"), "are in /etc/apt/sources.list,"),
        (in_own_file("deb-src [signed-by=/b.gpg] file:/u/ x main"), "Signed-By"),
        (in_own_file("deb [signed-by=/b.gpg] file:/s x contrib"), "other.sources"),
        (in_own_file("deb [signed-by=/a.gpg trusted=yes] file:/u x other"), "Trusted"),
        (in_own_file("deb [signed-by=b.gpg] file:/v x main"), "not a fingerprint"),
        (in_own_file("deb flie:/v x main"), "method driver"),
        (offline("deb file:/v ./", "file: /etc/apt/sources.list.d/my repo.list"), "would ignore"),
        (offline("deb file:/v ./", "file: /etc/apt/sources.list.d/c++.list"), "would ignore"),
        (offline("deb file:/v ./", "file: /etc/apt/sources.list.d/.a.list"), "would ignore"),
        (offline("deb file:/v ./", "file: /etc/apt/a.list"), "apt does not read"),
    ];
    let table = table.each_ref().map(|(state, message)| (state.as_str(), *message));
    host.assert_all_fail(&table);
    for (state, _) in table {
        assert_eq!(host.apply(state, true)["result"], false, "{state}");
    }

    // Sources that already conflict do not count as success, and a state can repair them.
    host.write(LIST, "deb [signed-by=/b.gpg] file:/u x other\n");
    host.assert_all_fail(&[(&in_own_file("deb [signed-by=/b.gpg] file:/u x other"), "Signed-By")]);
    let repaired = "deb [signed-by=/a.gpg] file:/u x other";
    assert_converges_to(&host, &in_own_file(repaired), LIST, format!("{repaired}\n").as_bytes());
}

#[test]
fn a_repository_that_apt_rejects_is_undone_with_its_key() {
    let Some(host) = with_source(Sandbox::new()) else { return };
    host.sh(&format!(
        "sed -i s/file:/copy:/ {LIST}; apt-get update; gpg='gpg --homedir /tmp/gpg --batch'
        $gpg --passphrase '' --quick-generate-key other@example.invalid ed25519 sign never
        $gpg --export other@example.invalid > /tmp/salt/other.gpg"
    ));
    let files = "find /etc/apt /tmp/web -type f -exec cksum {} + -o -print | sort";
    let before = host.sh(files);
    for (line, message) in [
        ("[signed-by=/tmp/web/key.gpg] copy:/tmp/repo", "NO_PUBKEY"),
        ("[signed-by=/etc/apt/new/keys/a.gpg] copy:/tmp/repo", "NO_PUBKEY"),
        ("file:///tmp/gone/", "does not have a Release file"),
    ] {
        let state = format!(
            "pkgrepo.managed name: 'deb {line} ./', file: {LIST}, key_url: 'salt://other.gpg'"
        );
        assert_eq!(host.assert_fails(&state, message)["changes"], json!({}));
        assert_eq!(host.sh(files), before);
    }
    // apt's messages spell these differently.
    for line in ["file:/tmp/gone/$(ARCH) /", "file:/tmp/gone $(ARCH)/", "file:/tmp/go%20ne /"] {
        let state = format!("pkgrepo.managed name: 'deb {line}', file: {LIST}");
        assert_eq!(host.assert_fails(&state, "were undone")["changes"], json!({}));
        assert_eq!(host.sh(files), before);
    }
    host.sh("apt-cache show alpha");
    // Another repository's failure rolls nothing back.
    host.write(LIST, "deb file:/tmp/gone ./\n");
    let good = "deb [signed-by=/tmp/web/key.gpg] file:/tmp/repo ./";
    let done = host.assert_fails(&format!("pkgrepo.managed name: '{good}'"), "file:/tmp/gone");
    assert_eq!(done["changes"], json!({"repo": good}));
    assert_file_content(&host, MAIN, format!("{good}\n").as_bytes());
}

#[test]
fn only_what_apt_reads_counts_as_present() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let (line, stanza) =
        ("deb file:/s x main", "Types: deb\nURIs: file:/s\nSuites: x\nComponents: main\n");
    let absent = format!("pkgrepo.absent name: '{line}'");
    let mut files = Vec::from_iter(
        ["no", "false", "0", "OFF", "without", "disable"]
            .map(|it| (STANZAS, format!("{stanza}Enabled: {it}"))),
    );
    files.extend([
        (STANZAS, format!("enabled :\n\tFalse\n{stanza}").replace('\n', "\r\n")),
        (STANZAS, stanza.replace("Components: main", "Components: other\n# main")),
        ("/etc/apt/sources.list.d/my repo.sources", stanza.into()),
        ("/etc/apt/sources.list.d/my repo.list", line.into()),
        ("/etc/apt/sources.list.d/directory.list/a.list", line.into()),
    ]);
    for (path, text) in files {
        host.write(path, &text);
        assert_eq!(host.apply(&absent, false)["changes"], json!({}), "{text}");
        assert_eq!(
            host.apply(&in_own_file(line), false)["changes"],
            json!({"repo": line}),
            "{text}"
        );
        host.sh(&format!("rm {LIST} '{path}'"));
    }
    let other = "Types: deb\nURIs: file:/t\nSuites: x\nComponents: main\nEnabled: no\n";
    for text in [
        format!("{stanza}\n{other}").replace('\n', "\r\n"),
        stanza.replace("Components: main", "Components:\n# Enabled: no\n\tother\n main"),
        stanza.replace("deb", "deb-src deb").replace(": x", ": w x") + "Enabled: true",
    ] {
        host.write(STANZAS, &text);
        host.assert_unchanged(&in_own_file(line));
        if text.contains("/t\r") {
            assert_converges_to(&host, &absent, STANZAS, other.replace('\n', "\r\n").as_bytes());
        } else {
            host.assert_all_fail(&[(&absent, "other.sources")]);
        }
    }

    host.write(STANZAS, &format!("# Ours\n{stanza}Enabled: yes\n\n{other}"));
    let disabled = format!("# Ours\nEnabled: no\n{stanza}\n{other}");
    assert_converges_to(&host, &offline(line, "disabled: true"), STANZAS, disabled.as_bytes());

    // As add-apt-repository writes it.
    let ppa = "Types: deb deb-src\nURIs: https://ppa.launchpadcontent.net/team/tools/ubuntu/\n\
        Suites: noble\nComponents: main\nSigned-By:\n -----BEGIN PGP PUBLIC KEY BLOCK-----\n .\n a\n \
        -----END PGP PUBLIC KEY BLOCK-----\n";
    host.write(STANZAS, ppa);
    let (removed, is_gone) = (json!({"repo": "ppa:team/tools"}), format!("[ ! -e {STANZAS} ]"));
    host.assert_converges("pkgrepo.absent ppa: team/tools", removed, &is_gone);
}

#[test]
fn lines_that_are_not_managed_keep_their_bytes() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let write = |path, bytes: &[u8]| fs::write(host.path(path), bytes).unwrap();
    write(STANZAS, b"# Z\xfcrich\nTypes: deb\nURIs: file:/s\nSuites: x\nComponents: main");
    let start: &[u8] = b"# Z\xfcrich\r\n deb\tfile:/a  x main \n# deb file:/b x main old\r\n";
    let with = |end: &[u8]| [start, end].concat();
    write(MAIN, &with(b"deb file:/b x main other # caf\xe9\r\n# end"));
    let absent = "pkgrepo.absent name: 'deb file:/b x main'";
    assert_converges_to(&host, absent, MAIN, &with(b"deb file:/b x other # caf\xe9\r\n# end"));
    let added = with(b"deb file:/b x other # caf\xe9\r\n# end\r\ndeb file:/c ./\r\n");
    assert_converges_to(&host, &offline("deb file:/c ./", ""), MAIN, &added);
    let changed = with(b"deb [lang=de] file:/b x other # caf\xe9\r\n# end\r\ndeb file:/c ./\r\n");
    assert_converges_to(&host, &offline("deb [lang=de] file:/b x other", ""), MAIN, &changed);

    // apt reads no file that begins with a byte order mark.
    write(LIST, b"\xef\xbb\xbfdeb file:/d ./\n");
    host.assert_all_fail(&[(
        &offline("deb file:/e ./", ""),
        "test.list begins with a byte order mark",
    )]);
    assert_converges_to(&host, &in_own_file("deb file:/d ./"), LIST, b"deb file:/d ./\n");
    write(LIST, b"\xef\xbb\xbfdeb file:/d ./\n# Kept.");
    assert_converges_to(&host, "pkgrepo.absent name: 'deb file:/d ./'", LIST, b"# Kept.");
}

#[test]
fn entries_in_one_file_move_to_a_new_key_together() {
    let Some(host) = with_repository(Sandbox::new()) else { return };
    let list = |options: &str| {
        format!(
            "deb {options}file:/u x main\ndeb-src {options}file:/u x main # Kept.\n\
             deb [signed-by=/a.gpg] file:/u y main\n# deb [signed-by=/a.gpg] file:/u x other\n"
        )
    };
    let new = "[signed-by=/b.gpg] ";
    let [binary, source] = ["deb", "deb-src"].map(|it| format!("{it} {new}file:/u x main"));
    for old in ["[signed-by=/a.gpg] ", ""] {
        host.write(LIST, &list(old));
        let changes = json!({"other lines": [format!("{source} # Kept.")]});
        host.assert_converges(&in_own_file(&binary), changes, "apt-get update --print-uris");
        assert_file_content(&host, LIST, list(new).as_bytes());
        host.assert_unchanged(&in_own_file(&source));
    }
    // A new entry changes no other entry's key, and an entry in another file is not updated.
    host.assert_all_fail(&[(&in_own_file("deb [signed-by=/c.gpg] file:/u x other"), "Signed-By")]);
    host.write(MAIN, &format!("deb {new}file:/u x contrib\n"));
    host.assert_all_fail(&[(&in_own_file("deb [signed-by=/c.gpg] file:/u x main"), "Signed-By")]);
}

#[test]
fn an_edit_of_a_list_by_another_job_is_not_lost() {
    let Some(host) = with_repository(Sandbox::new()) else { return };
    // A long file makes each edit take a while.
    host.write(LIST, &"# Filler.\n".repeat(5_000));
    let appends = std::thread::scope(|scope| {
        let state = scope.spawn(|| host.apply(&in_own_file("deb file:/u x main"), false));
        let mut appends = 0;
        while !state.is_finished() {
            appends += 1;
            host.answer(&["file.append", LIST, &format!("deb file:/v{appends} x main")]);
        }
        assert_eq!(state.join().unwrap()["result"], true);
        appends
    });
    assert_eq!(host.sh(&format!("grep -c ^deb {LIST}")), (appends + 1).to_string());
}

#[test]
fn a_new_login_replaces_the_old_one() {
    let Some(host) = Host::on(Sandbox::new()) else { return };
    let line = |kind: &str, word: &str| format!("{kind} http://u:{word}@127.0.0.1:9/r x main");
    let both = |word: &str| format!("{}\n{}\n", line("deb-src", word), line("deb", word));
    let state = in_own_file(&line("deb", "new"));
    host.write(LIST, &both("old"));
    assert_converges_to(&host, &state, LIST, both("new").as_bytes());
    host.sh(&format!("rm {LIST}"));
    host.write(MAIN, &(line("deb", "old") + "\n"));
    assert_converges_to(&host, &state, MAIN, (line("deb", "new") + "\n").as_bytes());
    assert_file_content(&host, LIST, b"");

    host.write(MAIN, &(line("deb", "old") + " contrib\n"));
    host.assert_all_fail(&[(&state, "an earlier entry in /etc/apt/sources.list has")]);
    assert_converges_to(
        &host,
        "pkgrepo.absent name: 'deb http://127.0.0.1:9/r x main contrib'",
        MAIN,
        b"",
    );
}
