BUILD_PACKAGES = gcc libc6-dev pkg-config libudev-dev
VM_PACKAGES = qemu-system-x86 mmdebstrap uidmap genext2fs e2fsprogs busybox-static cpio kmod xz-utils \
	libelf1 dpkg-dev python3-pip

.PHONY: demo test test-host test-vm lint deb

demo:
	@scripts/need.sh $(BUILD_PACKAGES)
	scripts/demo.sh

test: test-host
	@if tests/vm/check-host.sh; then $(MAKE) --no-print-directory test-vm; \
	else printf '\n***** THE VM TESTS DID NOT RUN, for the reason above. *****\n\n' >&2; fi

test-host:
	@scripts/need.sh $(BUILD_PACKAGES) git mdevctl mount util-linux bsdutils
	cargo test --locked
	scripts/demo.sh
	tests/install.sh

test-vm:
	@tests/vm/check-host.sh
	@scripts/need.sh $(BUILD_PACKAGES) $(VM_PACKAGES)
	cargo test --locked --test vm -- $(ONLY)

lint:
	@scripts/need.sh $(BUILD_PACKAGES) git shellcheck
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	cargo clippy --locked --test vm -- -D warnings
	git grep -zlE '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs -0 shellcheck

deb:
	@packaging/deb/build.sh target/deb
