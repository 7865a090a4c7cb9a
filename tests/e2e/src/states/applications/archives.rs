//! `archive.extracted` and `archive.*`.

use serde_json::json;

use super::{Host, with_server};

/// Packs /tmp/src/app in every format.
const PACK: &str =
    "mkdir -p /tmp/src/app/bin; cd /tmp/src; echo 1 > app/bin/run; chmod 750 app/bin/run
    ln app/bin/run app/hard; ln -s bin/run app/link; seq 100000 > 'app/é data'; useradd dev
    chown dev app/bin/run; touch -d @1000000000 app/bin/run app/bin; chmod 555 app/bin
    for kind in tar tgz tar.bz2 tar.xz tar.zst; do tar --sort=name -caf /tmp/app.$kind app; done
    zip -qry /tmp/app.zip app; zip -qry -P secret /tmp/locked.zip app; cp /tmp/app.tgz /tmp/salt";

fn packed() -> Option<Host> {
    with_server().inspect(|host| drop(host.sh(PACK)))
}

fn extracted(arguments: &str) -> String {
    format!("archive.extracted name: /srv/out, {arguments}")
}

#[test]
fn every_format_is_extracted_once_with_its_modes_owners_and_links() {
    let Some(host) = packed() else { return };
    let same = "cd /srv/out; diff -r --no-dereference app /tmp/src/app; [ $(stat -c %a app/bin/run) = 750 ]";
    let exact = format!(
        "{same}; [ \"$(stat -c '%U %Y %h' app/hard) $(stat -c '%a %Y' app/bin)\" = 'dev 1000000000 2 555 1000000000' ]"
    );
    let names = ["app", "app/bin", "app/bin/run", "app/hard", "app/link", "app/é data"];
    for source in [
        "/tmp/app.tar",
        "salt://app.tgz",
        "/tmp/app.tar.bz2",
        "file:///tmp/app.tar.xz",
        "/tmp/app.tar.zst",
    ] {
        let changes = json!({"directories_created": ["/srv/out/"], "extracted_files": names});
        host.assert_converges(&extracted(&format!("source: '{source}'")), changes, &exact);
        host.sh("rm -r /srv/out");
    }
    let created = json!({"directories_created": ["/srv/out/"]});
    host.assert_converges(&extracted("source: /tmp/locked.zip, password: secret"), created, same);
    let owned = extracted("source: /tmp/app.zip, user: dev, group: dev");
    let is_owned = "[ -z \"$(find /srv/out/app ! -user dev -o ! -group dev)\" ]";
    host.assert_converges(&owned, json!({"updated ownership": true}), is_owned);

    host.sh("cd /srv/out/app; rm link; mkdir link; touch extra");
    host.assert_all_fail(&[(
        &extracted("source: /tmp/app.tar"),
        "`force: True` removes them: app/link",
    )]);
    let forced = extracted("source: /tmp/app.tar, force: true, trim_output: 1");
    let changes = json!({"removed": ["/srv/out/app/link"], "extracted_files": ["app"]});
    host.assert_converges(&forced, changes, "cd /srv/out/app; [ -L link -a -e extra ]");
    host.sh("rm /srv/out/app/hard; touch /srv/out/other");
    let cleaned = format!("{same}; [ -e other ]");
    host.assert_converges(
        &extracted("source: /tmp/app.tar, clean: true"),
        json!({"removed": ["/srv/out/app"]}),
        &cleaned,
    );
    let stripped =
        "source: /tmp/app.tgz, options: 'xz --strip-components 1 --exclude=*data --no-same-owner'";
    host.assert_converges(
        &extracted(&format!("{stripped}, enforce_toplevel: false, clean_parent: true")),
        json!({"removed": ["/srv/out/app", "/srv/out/other"]}),
        "cd /srv/out; [ \"$(echo *) $(stat -c %U hard)\" = 'bin hard link root' ]",
    );
    // The proof compares the result with GNU tar's.
    let transform = r#"--transform "s,^app,/new&,;s/b\(i\)n\+/\1-\1/g""#;
    host.assert_converges(
        &format!("archive.extracted name: /srv/renamed, source: /tmp/app.tar, options: '{transform}'"),
        json!({"directories_created": ["/srv/renamed/"]}),
        &format!("mkdir /tmp/gnu; tar -C /tmp/gnu -xf /tmp/app.tar {transform}; diff -r /tmp/gnu /srv/renamed"),
    );
    let flat = "source: /tmp/app.zip, options: -j app/bin/*, enforce_toplevel: false, extract_perms: false";
    host.assert_converges(
        &extracted(flat),
        json!({"extracted_files": ["app/bin/run"]}),
        "[ ! -x /srv/out/run ]",
    );
    host.assert_unchanged(&extracted("source: /tmp/nothing.zip, if_missing: /srv/out/run"));

    host.sh(
        "cd /tmp; head -c 30000 app.tar > cut.tar; echo '<html>' > page.tgz; cp app.tar /srv/out
        for kind in tgz tar.xz zip; do head -c -4 app.$kind > cut.$kind; done",
    );
    host.assert_all_fail(&[
        (&extracted(stripped), "single top-level directory"),
        (&extracted("source: /tmp/cut.tar"), "damaged"),
        (&extracted("source: /tmp/cut.tgz"), "damaged"),
        (&extracted("source: /tmp/cut.tar.xz"), "xz failed"),
        (&extracted("source: /tmp/cut.zip"), "not a zip archive"),
        (&extracted("source: /tmp/page.tgz"), "not a tar archive"),
        (&extracted("source: /tmp/locked.zip"), "set `password`"),
        (
            &extracted("source: /tmp/locked.zip, password: wrong, clean_parent: true"),
            "cannot extract",
        ),
        (&extracted("source: /srv/out/app.tar, clean_parent: true"), "would remove the archive"),
        (&extracted("source: /tmp/app.tar, options: -x app/nothing"), "no member \"app/nothing\""),
        (
            &extracted("source: /tmp/app.tar, options: --to-command=id"),
            "`--to-command` is not supported",
        ),
        (&extracted("source: /tmp/app.tar, signature: /tmp/sig"), "could not be verified"),
        (&extracted("source: /tmp/app.tar, user: nobody-here"), "there is no user"),
        (&extracted("source: /tmp/app.tar, options: --transform s/^app/../"), "may lead out"),
        (&extracted("source: /tmp/app"), "`archive_format`"),
    ]);
    host.sh("mkdir -p /srv/zip/app/bin; touch /srv/zip/app/bin/.hidden");
    host.sh("ln -s app.zip /tmp/link.zip; chown -h dev /tmp/link.zip");
    host.call(&["archive.unzip", "/tmp/link.zip", "/srv/zip", "runas=dev"])
        .fails(1, "is not followed");
    host.assert_answers(&[
        ("archive.list /tmp/app.tar.xz strip_components=2", json!(["run"])),
        (
            "archive.list /tmp/locked.zip verbose=True",
            json!({"top_level_dirs": ["app/"], "links": ["app/link"]}),
        ),
        ("archive.is_encrypted /tmp/locked.zip", json!(true)),
        (
            "archive.unzip /tmp/app.zip /srv/zip options=app/bin/run runas=dev",
            json!(["app/bin/run"]),
        ),
        ("archive.tar cvf /tmp/new.tar app/b*/* cwd=/srv/zip", json!(["app/bin/run"])),
        ("archive.gzip /tmp/new.tar", json!([])),
        ("archive.list /tmp/new.tar.gz", json!(["app/bin/run"])),
    ]);
}

#[test]
fn a_download_is_repeated_only_if_needed_and_a_failure_is_not_forgotten() {
    let Some(host) = packed() else { return };
    let web = |arguments: &str| {
        let hash = host.sh("sha256sum /tmp/app.tar | cut -c-64");
        extracted(&format!(
            "source: 'http://127.0.0.1:8000/app.tar', source_hash: {hash}, {arguments}"
        ))
    };
    host.assert_all_fail(&[
        (&extracted("source: 'http://127.0.0.1:8000/app.tar'"), "needs a `source_hash`"),
        (&web("").replace("app.tar", "app.tgz"), "has the digest"),
    ]);
    host.sh(": > /tmp/asked");
    let has = |text: &str, downloads: u8| {
        format!("[ $(cat /srv/out/app/hard)$(wc -l < /tmp/asked) = {text}{downloads} ]")
    };
    let some = json!({"extracted_files": ["app"]});
    host.assert_converges(&web("trim_output: 1"), some.clone(), &has("1", 1));
    host.sh("cd /tmp/src; echo 2 > app/hard; tar --sort=name -cf /tmp/app.tar app");
    assert_eq!(host.apply(&web(""), false)["changes"], json!({}));
    let updated = web("trim_output: 1, source_hash_update: true");
    host.assert_converges(&updated, some.clone(), &has("2", 3));
    host.sh("rm /srv/out/app/link");
    host.assert_unchanged(&web("skip_files_list_verify: true"));
    host.assert_converges(&updated, some.clone(), &has("2", 4));

    // An upgrade to another URL with the same members, and a rollback.
    host.sh("cd /tmp/src; echo 3 > app/hard; tar --sort=name -cf /tmp/app3.tar app");
    let hash = host.sh("sha256sum /tmp/app3.tar | cut -c-64");
    let upgraded = extracted(&format!(
        "source: 'http://127.0.0.1:8000/app3.tar', source_hash: {hash}, trim_output: 1, source_hash_update: true"
    ));
    host.assert_converges(&upgraded, some.clone(), &has("3", 5));
    host.assert_converges(&updated, some.clone(), &has("2", 6));

    // A name that is too long for the file system stops the extraction after `if_missing`.
    let pack = |name: &str| {
        format!("tar -C /tmp/src --sort=name -cf /tmp/new.tar --transform 's/link/{name}/' app")
    };
    host.sh(&format!("rm -r /srv/out/app; {}", pack(&"x".repeat(300))));
    let guarded = extracted("source: /tmp/new.tar, trim_output: 1, if_missing: /srv/out/app/bin");
    assert_eq!(host.assert_fails(&guarded, "too long")["changes"], some);
    host.assert_fails(&guarded, "too long");
    host.sh(&format!("[ -e /srv/out/app/bin ]; {}", pack("link")));
    host.assert_converges(&guarded, some, "diff -r /srv/out/app /tmp/src/app");
}

/// Writes /tmp/bad.tar and /tmp/bad.zip. A member is `NAME`, `NAME/`, `NAME>SYMLINK` or `NAME=HARDLINK`.
const CRAFT: &str = r#"
import io, re, sys, tarfile, zipfile
with tarfile.open("/tmp/bad.tar", "w") as tar, zipfile.ZipFile("/tmp/bad.zip", "w") as zip:
    for member in sys.argv[1:]:
        name, kind, target = re.match("([^>=]*)(.?)(.*)", member).groups()
        info, entry = tarfile.TarInfo(name), zipfile.ZipInfo(name)
        info.type = {">": tarfile.SYMTYPE, "=": tarfile.LNKTYPE}.get(kind, tarfile.DIRTYPE if name[-1] == "/" else tarfile.REGTYPE)
        info.linkname, info.mode, info.size = target, 0o777, 4 * info.isreg()
        entry.external_attr = 0o120777 << 16 if kind == ">" else 0
        tar.addfile(info, io.BytesIO(b"evil"))
        zip.writestr(entry, target or "evil")
"#;

#[test]
fn a_member_never_leaves_its_directory() {
    let Some(host) = with_server() else { return };
    host.write("/tmp/craft.py", CRAFT);
    host.sh("mkdir -p /srv/outside /srv/out/real; echo mine > /srv/outside/file; ln -s real /srv/out/inner");
    let outside = || host.sh("find /srv -path /srv/out -prune -o -printf '%p %T@ %s %m %n %u\n'");
    let before = outside();
    let state = |members: &str, format: &str, arguments: &str| {
        host.sh(&format!("python3 /tmp/craft.py '{}'", members.replace(' ', "' '")));
        extracted(&format!("source: /tmp/bad.{format}, enforce_toplevel: false, {arguments}"))
    };
    for (members, formats, message) in [
        ("ok ../outside/file", "tar zip", "may lead out"),
        ("ok /srv/outside/file", "tar zip", "may lead out"),
        ("link>../outside link/file", "tar zip", "is below \"link\""),
        ("link/file link>/srv/outside", "tar zip", "is both a directory"),
        (".>/srv/outside file", "tar zip", "would replace the destination"),
        ("hard=../outside/file", "tar", "may lead out"),
        ("link>../outside hard=link/file", "tar", "hard link to a file that is not extracted"),
    ] {
        for format in formats.split(' ') {
            host.assert_all_fail(&[(&state(members, format, "force: true"), message)]);
        }
    }
    let succeeds = |members: &str, arguments: &str| {
        let done = host.apply(&state(members, "tar", arguments), false);
        assert_eq!(done["result"], true, "{done:#}");
    };
    // A file replaces a symlink or a hard link, and is not written through it.
    host.sh("ln /srv/outside/file /srv/out/hard");
    succeeds("./ hard over>../outside/file over", "user: nobody");
    succeeds("old>../outside copy=old inner/file", "user: nobody");
    host.sh("cd /srv/out; [ $(cat hard over real/file) = evilevilevil -a -L copy ]");
    host.assert_all_fail(&[(&state("old/file", "zip", "overwrite: true"), "`force: True`")]);
    host.assert_fails(&state("real/l>/srv/outside inner/l/file", "tar", ""), "out of /srv/out");
    host.call(&["archive.unzip", "/tmp/bad.zip", "/srv/out"]).fails(1, "out of /srv/out");
    succeeds("old/file", "force: true");
    assert_eq!(outside(), before);
}
