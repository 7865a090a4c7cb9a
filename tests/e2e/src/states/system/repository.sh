# Makes a signed repository of tiny packages in /tmp/repo. Version 2.0 of alpha waits in /tmp/later,
# and /tmp/publish lists and signs what the repository then has. /tmp/bare adds a package without files.
mkdir -p /tmp/repo /tmp/later /tmp/salt /tmp/web/pks
cd /tmp
# dpkg is quick when it knows of nothing else.
rm -rf /var/lib/dpkg/info /var/lib/dpkg/triggers /var/lib/apt/extended_states
mkdir /var/lib/dpkg/info /var/lib/dpkg/triggers
: > /var/lib/dpkg/status

package() { # FOLDER NAME VERSION [FIELD [POSTINST]]
    rm -rf build
    mkdir -p build/DEBIAN build/etc
    printf 'Package: %s\nVersion: %s\nArchitecture: all\nMaintainer: Test\nDescription: Test\n%s\n' \
        "$2" "$3" "${4:-}" | sed '/^$/d' > build/DEBIAN/control
    echo "$3" > "build/etc/$2.conf"
    echo "/etc/$2.conf" > build/DEBIAN/conffiles
    printf '#!/bin/sh\n%s\n' "${5:-}" > build/DEBIAN/postinst
    chmod +x build/DEBIAN/postinst
    dpkg-deb -Znone --build build "$1"
}
package repo alpha 1.0
package repo alpha 1.5
package later alpha 2.0
package repo beta 1:3.0 'Depends: gamma'
package repo gamma 1.0
package repo c++ 1.0
package repo faulty 1.0 'Depends: c++' 'echo out of order; exit 1'
package repo slow 1.0 '' 'touch /tmp/begun; until [ -e /tmp/go ]; do sleep 0.05; done'
package salt loose 1.0

mkdir -m 700 gpg
gpg="gpg --homedir /tmp/gpg --batch --yes"
$gpg --passphrase '' --quick-generate-key test@example.invalid ed25519 sign never
$gpg --armor --export | tee web/pks/lookup > salt/key.asc
$gpg --export > web/key.gpg
$gpg --with-colons --list-keys | awk -F: '/^fpr/ { print $10 }' > keyid

cat > bare <<'END'
# NAME VERSION ARCHITECTURE [FIELD [POSTINST]]
build=$(mktemp -d)
mkdir -m 755 "$build/DEBIAN"
printf 'Package: %s\nVersion: %s\nArchitecture: %s\nMaintainer: Test\nDescription: Test\n%s\n' \
    "$1" "$2" "$3" "${4:-}" | sed '/^$/d' > "$build/DEBIAN/control"
printf '#!/bin/sh\n%s\n' "${5:-}" > "$build/DEBIAN/postinst"
chmod 755 "$build" "$build/DEBIAN/postinst"
dpkg-deb -Znone --build "$build" /tmp/repo
END

cat > publish <<END
cd /tmp/repo
for deb in *.deb; do
    dpkg-deb --field \$deb
    echo "Filename: ./\$deb"
    echo "Size: \$(stat -c %s \$deb)"
    echo "SHA256: \$(sha256sum < \$deb | cut -c -64)"
    echo
done > Packages
{
    echo "Date: \$(date -Ru)"
    echo "SHA256:"
    echo " \$(sha256sum < Packages | cut -c -64) \$(stat -c %s Packages) Packages"
} | $gpg --clearsign > InRelease
END
sh -e publish
