BUILD_PACKAGES = gcc libc6-dev pkg-config libudev-dev

.PHONY: demo test lint deb

demo:
	@scripts/need.sh $(BUILD_PACKAGES)
	scripts/demo.sh

test:
	@scripts/need.sh $(BUILD_PACKAGES) git mdevctl mount util-linux bsdutils
	cargo test --locked
	scripts/demo.sh
	tests/install.sh

lint:
	@scripts/need.sh $(BUILD_PACKAGES) git shellcheck
	cargo fmt --check
	cargo clippy --locked --all-targets -- -D warnings
	git grep -zlE '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs -0 shellcheck

deb:
	@packaging/deb/build.sh target/deb
