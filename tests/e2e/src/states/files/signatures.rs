//! Sources and checksum files that must be signed.

use serde_json::{Value, json};

use super::Host;

/// Ann and Bob are in the keyring `trusted`, and Eve is not.
const SET_UP: &str = r#"
mkdir -m 700 signing trusted
trap 'gpgconf --homedir signing --kill gpg-agent' EXIT
g() { gpg --homedir signing --batch --quiet "$@"; }
for who in ann bob eve; do g --passphrase= --quick-gen-key $who@test ed25519; done
g --export ann@test bob@test >keys
gpg --homedir trusted --batch --quiet --no-autostart --import keys || true
echo '{{ 1 + 1 }}' >data; echo other >other
mkdir app; cp data app; tar cf app.tar app
g -u ann@test -u eve@test -o data.sig -b data
g -u eve@test -o eve.sig -b data
g -u ann@test -o app.sig -b app.tar
sha256sum data app.tar | g -u bob@test --clearsign >sums
{ sha256sum other; cat sums; } >extended
g -u ann@test -o armored -a -s data
g -u ann@test -o binary.zip -s data; echo unsigned >>binary.zip
sed '$i unsigned line' sums >in_armor
sed '/BEGIN PGP SIGNATURE/a Comment: unsigned' sums >in_header
"#;

#[test]
fn only_what_a_known_key_has_signed_is_used() {
    let host = Host::new(SET_UP);
    let [ann, bob] = ["ann", "bob"].map(|who| {
        let list = format!("gpg --homedir trusted --with-colons -k {who}@test | grep ^fpr");
        host.sh(&list).split(':').nth(9).unwrap().to_owned()
    });
    let apply = |function: &str, name: &str, arguments: &str| -> Value {
        let state =
            format!("s: {{{function}: [name: '@/{name}', gnupghome: '@/trusted', {arguments}]}}");
        let run = host.0.apply(&host.expand_paths(&state), &[]);
        run.result("s").clone()
    };
    let signed = "source: '@/data', signature: '@/data.sig'";
    let listed = "source_hash: '@/extended', source_hash_sig: True";
    let refused = [
        ("source: '@/other', signature: '@/data.sig'".to_owned(), "BAD signature"),
        ("source: '@/data', signature: '@/eve.sig'".into(), "could not be verified"),
        ("source: '@/data', signature: '@/absent'".into(), "there is no file"),
        ("source: '@/data', signature: True".into(), "could not be verified"),
        ("source: '@/extended', signature: True".into(), "outside of the signed message"),
        ("source: '@/binary.zip', signature: True".into(), "could not be verified"),
        ("source: '@/in_armor', signature: True".into(), "could not be verified"),
        ("source: '@/in_header', signature: True".into(), "outside of the signed message"),
        (format!("source: '@/other', {listed}"), "has no digest"),
        (format!("source: '@/data', {listed}, skip_verify: True"), "`source_hash_sig` needs"),
        (format!("{signed}, signed_by_any: '{bob}'"), "`signed_by_any`"),
        (format!("{signed}, signed_by_all: ['{ann}', '{bob}']"), bob.as_str()),
        (format!("{signed}, signed_by_any: []"), "is empty"),
        (format!("{signed}, signed_by_all: []"), "is empty"),
        (format!("{signed}, sig_backend: other"), "is not supported"),
        (format!("source: '@/data', signed_by_any: '{ann}'"), "need `signature`"),
        ("contents: a, signature: True".into(), "need a `source`"),
    ];
    for (arguments, why) in refused {
        let result = apply("file.managed", "out", &arguments);
        let comment = result["comment"].as_str().unwrap();
        assert!(result["result"] == false && comment.contains(why), "{arguments}: {result:#}");
    }
    let result = apply("archive.extracted", "out", "source: '@/app.tar', signature: '@/data.sig'");
    assert!(result["comment"].as_str().unwrap().contains("BAD signature"), "{result:#}");
    let result = apply("archive.extracted", "out", "source: '@/binary.zip', signature: True");
    assert!(result["comment"].as_str().unwrap().contains("could not be verified"), "{result:#}");
    host.sh("test ! -e out");

    let accepted = [
        (
            "file.managed",
            "a",
            format!("{signed}, template: jinja, signed_by_any: ['{bob}', '{ann}']"),
        ),
        ("file.managed", "b", format!("source: '@/data', {listed}, signed_by_all: '{bob}'")),
        ("file.managed", "c", "source: '@/sums', signature: True".into()),
        ("file.managed", "f", "source: '@/armored', signature: True".into()),
        ("archive.extracted", "d", "source: '@/app.tar', signature: '@/app.sig'".into()),
        ("archive.extracted", "e", format!("source: '@/app.tar', {listed}")),
    ];
    for (function, name, arguments) in accepted {
        for has_changes in [true, false] {
            let result = apply(function, name, &arguments);
            let found = (result["result"] == true, result["changes"] != json!({}));
            assert_eq!(found, (true, has_changes), "{arguments}: {result:#}");
        }
    }
    host.sh("test $(cat a) = 2 && cmp b data && cmp c sums && cmp d/app/data data && cmp e/app/data data");

    // Content that is already in place is verified too, without a download.
    let digest = host.sh("sha256sum data | cut -c -64");
    let present = format!("source: 'http://127.0.0.1:1/data', source_hash: '{}'", digest.trim());
    for (function, name, arguments, is_accepted) in [
        ("file.managed", "b", format!("{present}, signature: '@/data.sig'"), true),
        ("file.managed", "b", format!("{present}, signature: '@/eve.sig'"), false),
        (
            "archive.extracted",
            "e",
            format!("source: '@/app.tar', {listed}, signature: '@/eve.sig'"),
            false,
        ),
    ] {
        let result = apply(function, name, &arguments);
        assert_eq!(result["result"], is_accepted, "{arguments}: {result:#}");
    }
}
