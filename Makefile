BUILD_PACKAGES = gcc libc6-dev pkg-config libudev-dev
STORE_PACKAGES = curl openssl util-linux
NODE_PACKAGES = runc containernetworking-plugins busybox-static iproute2 uidmap
CONSOLE_PACKAGES = chromium uidmap
HOST_TEST_PACKAGES = curl git mdevctl mount util-linux bsdutils
VM_PACKAGES = qemu-system-x86 mmdebstrap uidmap genext2fs e2fsprogs busybox-static cpio kmod xz-utils \
	libelf1 dpkg-dev python3-pip

.PHONY: console console-picture demo demo-cluster demo-kubernetes test test-packages test-tools test-host test-api test-cluster test-console test-kubernetes test-cuda test-gpu test-nova test-ansible test-vm lint bench soak fuzz mutants deb packages image

demo:
	@scripts/need.sh $(BUILD_PACKAGES)
	scripts/demo.sh

demo-cluster:
	@scripts/need.sh $(BUILD_PACKAGES) $(STORE_PACKAGES)
	scripts/demo-cluster.sh

demo-kubernetes:
	@scripts/need.sh $(BUILD_PACKAGES) $(STORE_PACKAGES)
	scripts/demo-kubernetes.sh

# Only the console's own targets, `lint` and `bench` need Node. Cargo takes the committed console/dist.
CONSOLE_TOOLS = console/node_modules/.package-lock.json
$(CONSOLE_TOOLS): console/package.json console/package-lock.json
	@command -v npm >/dev/null || scripts/need.sh nodejs npm
	cd console && npm ci --ignore-scripts

console: $(CONSOLE_TOOLS)
	cd console && npm run --silent types && npm run --silent format && npm run --silent build

console-picture: console
	@scripts/need.sh $(BUILD_PACKAGES) $(STORE_PACKAGES) $(CONSOLE_PACKAGES) fonts-inter
	scripts/cluster-store.sh install target/cluster
	cargo build --locked
	cd console && npm run --silent picture

test: test-host test-api test-cluster test-console test-cuda test-nova
	@if tests/vm/check-host.sh; then $(MAKE) --no-print-directory test-kubernetes test-ansible test-vm; \
	else printf '\n***** THE KUBERNETES, ANSIBLE AND VM TESTS DID NOT RUN, for the reason above. *****\n\n' >&2; fi

# Each target fetches what it needs. `.ci/run` calls these two first, so that the fetching overlaps the build.
test-packages:
	@scripts/need.sh $(BUILD_PACKAGES) $(HOST_TEST_PACKAGES) $(STORE_PACKAGES) $(NODE_PACKAGES) $(CONSOLE_PACKAGES) $(VM_PACKAGES) python3-venv rpm shellcheck

test-tools: $(CONSOLE_TOOLS)
	scripts/venv.sh target/python-tools scripts/requirements.txt
	scripts/venv.sh target/ansible/venv tests/ansible/requirements.txt
	scripts/venv.sh target/api/venv tests/api/requirements.txt
	scripts/venv.sh target/nova/28 tests/nova/requirements-28.txt
	scripts/venv.sh target/nova/34 tests/nova/requirements-34.txt
	tests/api/prometheus.sh target/api/prometheus
	scripts/kubernetes-node.sh install target/cluster
	scripts/venv.sh target/cluster/venv tests/cluster/requirements.txt
	tests/cuda/prepare.sh target/cuda
	tests/ansible/debian.sh target/ansible/debian.tar
	tests/vm/prepare.sh target/tmp/vm

test-host:
	@scripts/need.sh $(BUILD_PACKAGES) $(HOST_TEST_PACKAGES)
	cargo test --locked --workspace
	scripts/demo.sh
	tests/install.sh

test-api:
	@scripts/need.sh $(BUILD_PACKAGES) $(STORE_PACKAGES) python3-venv
	scripts/cluster-store.sh install target/cluster
	scripts/venv.sh target/api/venv tests/api/requirements.txt
	tests/api/prometheus.sh target/api/prometheus
	VGPUCTL_TEST_API="$$PWD/target/api" cargo test --locked --workspace --test api

test-cluster:
	@scripts/need.sh $(BUILD_PACKAGES) $(STORE_PACKAGES) python3-venv
	scripts/cluster-store.sh install target/cluster
	scripts/venv.sh target/cluster/venv tests/cluster/requirements.txt
	cargo test --locked --workspace --test cluster -- $(ONLY)
	$(if $(ONLY),,scripts/demo-cluster.sh)

test-console: $(CONSOLE_TOOLS)
	@scripts/need.sh $(BUILD_PACKAGES) $(STORE_PACKAGES) $(CONSOLE_PACKAGES)
	scripts/cluster-store.sh install target/cluster
	cargo build --locked
	cd console && npm test --silent -- $(if $(ONLY),--grep '$(ONLY)')

# Cargo starts the tests, and the benchmark, beside a kubelet.
BESIDE_KUBELET = --config 'target."cfg(unix)".runner = ["scripts/kubernetes-node.sh", "run", "target/cluster"]'
test-kubernetes:
	@scripts/need.sh $(BUILD_PACKAGES) $(STORE_PACKAGES)
	scripts/kubernetes-node.sh install target/cluster
	cargo test --locked --workspace --test kubernetes $(BESIDE_KUBELET) -- --test-threads 1 $(ONLY)
	$(if $(ONLY),,scripts/demo-kubernetes.sh)

test-cuda:
	@scripts/need.sh $(BUILD_PACKAGES) python3-venv
	tests/cuda/prepare.sh target/cuda
	cargo test --locked --workspace --test cuda -- $(ONLY)

# TORCH names a Python that has PyTorch, for the tests that need one.
test-gpu:
	@scripts/need.sh $(BUILD_PACKAGES) python3-venv
	tests/cuda/build.sh target/cuda
	VGPUCTL_TEST_TORCH='$(TORCH)' cargo test --locked --workspace --test gpu -- --test-threads 1 --nocapture \
		$(if $(TORCH),--include-ignored) $(ONLY)

test-nova:
	@scripts/need.sh $(BUILD_PACKAGES) python3-venv
	scripts/venv.sh target/nova/28 tests/nova/requirements-28.txt
	scripts/venv.sh target/nova/34 tests/nova/requirements-34.txt
	VGPUCTL_TEST_NOVA="$$PWD/target/nova" cargo test --locked --workspace --test nova

test-ansible: packages
	@tests/vm/check-host.sh
	@scripts/need.sh $(STORE_PACKAGES) mmdebstrap uidmap mount
	tests/ansible/debian.sh target/ansible/debian.tar
	target/ansible/venv/bin/python -B -m pytest -p no:cacheprovider -n auto --maxprocesses 4 --tb short \
		-k '$(ONLY)' tests/ansible

test-vm:
	@tests/vm/check-host.sh
	@scripts/need.sh $(BUILD_PACKAGES) $(VM_PACKAGES)
	cargo test --locked --workspace --test vm -- $(ONLY)

lint: $(CONSOLE_TOOLS)
	@scripts/need.sh $(BUILD_PACKAGES) git shellcheck python3-venv
	cargo fmt --all --check
	cargo fmt --check --manifest-path fuzz/Cargo.toml
	cargo clippy --locked --workspace --all-targets -- -D warnings
	cargo clippy --locked --workspace --test vm --test nova --test api --test cluster --test kubernetes --test cuda --test gpu -- -D warnings
	cargo clippy --locked --manifest-path fuzz/Cargo.toml --target-dir target --no-default-features -- -D warnings
	scripts/venv.sh target/python-tools scripts/requirements.txt
	target/python-tools/bin/ruff check --no-cache
	target/python-tools/bin/ruff format --no-cache --check
	tests/ansible/lint.sh
	cd console && npm run --silent lint
	git grep -zlE '^#!.*[/ ](ba)?sh$$' -- ':!*.md' ':!*.rs' | xargs -0 shellcheck

# The benchmarks start the release binary, so they can share the tests' build themselves. They time the
# planner and the scheduler in their own process, so that crate is optimised as in a release.
CORE_PROFILE = profile.dev.package.vgpuctl-core
bench: $(CONSOLE_TOOLS)
	@tests/vm/check-host.sh
	@scripts/need.sh $(BUILD_PACKAGES) $(STORE_PACKAGES) $(CONSOLE_PACKAGES) $(VM_PACKAGES) python3-venv time
	scripts/kubernetes-node.sh install target/cluster
	tests/cuda/build.sh target/cuda
	cargo build --locked --release
	cargo bench --locked --workspace --profile test --no-fail-fast --bench simulator --bench shares --bench vm \
		--bench cluster --config $(CORE_PROFILE).opt-level=3 --config $(CORE_PROFILE).debug-assertions=false -- $(ONLY)
	cargo bench --locked --workspace --profile test --bench kubernetes $(BESIDE_KUBELET) -- $(ONLY)

SEEDS = 0..1000
soak:
	@scripts/need.sh $(BUILD_PACKAGES)
	VGPUCTL_TEST_SEEDS='$(SEEDS)' cargo test --locked --workspace --test engine soak::the_promises_hold -- --nocapture

fuzz:
	scripts/fuzz.sh $(ONLY)

mutants:
	scripts/sabotage.sh
	scripts/mutants.sh

deb:
	@packaging/deb/build.sh target/deb

packages:
	@scripts/need.sh python3-venv
	rm -rf target/packages
	packaging/deb/build.sh target/packages
	packaging/rpm/build.sh target/packages
	scripts/venv.sh target/ansible/venv tests/ansible/requirements.txt
	ANSIBLE_HOME=target/ansible/home LC_ALL=C.UTF-8 target/ansible/venv/bin/ansible-galaxy collection build \
		--output-path target/packages packaging/ansible </dev/null

IMAGE = vgpuctl.io/vgpuctl:0.1.0
image:
	@scripts/need.sh $(BUILD_PACKAGES) busybox-static
	cargo build --locked --release
	packaging/kubernetes/image.sh target/vgpuctl-image.tar '$(IMAGE)' target/release/vgpuctl
