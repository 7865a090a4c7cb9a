# Turns the sandbox into a host of the family in $1, with a signed repository of tiny packages in
# /tmp/repo. A second one, /tmp/extra, has a newer alpha.
mkdir -p /tmp/repo /tmp/extra /tmp/salt /etc/rpm
cd /tmp
rm -rf /etc/debian_version /etc/os-release /etc/yum.repos.d /etc/zypp/repos.d /var/lib/rpm
echo '%_dbpath /var/lib/rpm' > /etc/rpm/macros
if [ "$1" = suse ]; then
    printf 'NAME="openSUSE Leap"\nID=opensuse-leap\nVERSION_ID=15.6\n' > /etc/os-release
    printf '[main]\nmultiversion = provides:multiversion(kernel)\n' > /etc/zypp/zypp.conf
else
    printf 'NAME="Rocky Linux"\nID=rocky\nVERSION_ID=9.4\n' > /etc/os-release
    touch /etc/system-release
    mkdir -p /etc/dnf/vars
    echo 9 > /etc/dnf/vars/releasever
    plugins=/var/cache/brine-tests/dnf-plugins-core modules=usr/lib/python3/dist-packages
    (cd $plugins && cp -r --parents etc/dnf/plugins/versionlock.* $modules/dnfpluginscore \
        $modules/dnf-plugins/versionlock.py /)
fi
rpm --initdb

package() { # FOLDER NAME VERSION [TAG [SECTION]]
    printf 'Name: %s\nVersion: %s\nRelease: 1\nSummary: Test\nLicense: MIT\n%b\n%%description\nTest\n%%files\n%b\n' \
        "$2" "$3" "${4:-}" "${5:-}" > "$2-$3.spec"
    rpmbuild --quiet -bb --target "${TARGET:-noarch}" -D "_rpmdir /tmp/$1" -D '_topdir /tmp/build' \
        -D '_rpmfilename %%{NAME}-%%{VERSION}.%%{ARCH}.rpm' "$2-$3.spec"
}
package repo alpha 1.0
package repo alpha 1.5 '' '%ghost %dir /opt/alpha'
package extra alpha 2.0
package repo beta 3.0 'Epoch: 1\nRequires: gamma'
package repo gamma 1.0 'Provides: perl(Gamma::Ray)\nProvides: mailer'
package repo delta 1.0 'Provides: mailer\nProvides: pattern() = server'
package repo kernel 1 'Provides: installonlypkg(kernel)\nProvides: multiversion(kernel)'
package repo kernel 2 'Provides: installonlypkg(kernel)\nProvides: multiversion(kernel)'
package repo faulty 1.0 '' '%pre -p <lua>\nerror("out of order")'
package repo slow 1 ''
package repo slow 2 '' '%post -p <lua>\nio.open("/tmp/begun", "w")\nrepeat posix.sleep(1) until io.open("/tmp/go")'
package salt loose 1.0
# zypper fails when its last package is removed.
package build system 1
rpm --install --force-debian build/system-1.noarch.rpm
if [ "$(uname -m)" = x86_64 ]; then
    TARGET=i686 package repo lib 1
    TARGET=x86_64 package repo lib 1
fi

cat > groups.xml <<'END'
<comps>
<group><id>tools</id><name>Some Tools</name><description>Test</description><packagelist>
<packagereq type="mandatory">gamma</packagereq>
<packagereq type="default">alpha</packagereq>
<packagereq type="default">delta</packagereq>
<packagereq type="default">elsewhere</packagereq>
<packagereq type="optional">beta</packagereq>
</packagelist></group>
<group><id>bad</id><name>Bad</name><packagelist><packagereq type="mandatory">faulty</packagereq></packagelist></group>
<environment><id>desk</id><name>Desk</name><grouplist><groupid>tools</groupid></grouplist>
<optionlist><groupid>bad</groupid></optionlist></environment>
</comps>
END

export GNUPGHOME=/tmp/gpg
mkdir -m 700 gpg
gpg --batch --passphrase '' --quick-generate-key test@example.invalid rsa2048 sign never
gpg --armor --export > key.asc
rpmsign -D '_gpg_name test@example.invalid' -D "__gpg $(command -v gpg)" --addsign repo/*.rpm extra/*.rpm
for folder in repo extra; do
    createrepo_c --quiet --no-database --groupfile /tmp/groups.xml $folder
    gpg --armor --detach-sign $folder/repodata/repomd.xml
    cp key.asc $folder/repodata/repomd.xml.key
done
