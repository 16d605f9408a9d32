#!/usr/bin/env bash
# Runs librdkafka's own tests against a server that the script starts, and prints a line for each.
# A test that librdkafka skips, or in which no part runs, fails. docs/kafka.md has the tests that
# are left out, with the reasons. The logs are in target/librdkafka/logs.
# Usage: tools/test-with-librdkafka.sh EMBARCADERO [NUMBER[:PART]]...
set -euo pipefail
if (($# == 0)); then
    echo "usage: $0 EMBARCADERO [NUMBER[:PART]]..." >&2
    exit 2
fi
embarcadero=$(realpath "$(command -v "$1")")
tests=("${@:2}")
cd "$(dirname "${BASH_SOURCE[0]}")/.."

if ((${#tests[@]} == 0)); then
    # The longest come first, since several run at once.
    tests=(0113 0102 0018 0033 0094 0118 {0001..0009} {0011..0017} 0019 0029 0030 0031 0034 0054
        0056 0070 0073 0090 0099)
    for part in DeleteTopics CreatePartitions DescribeConfigs DeleteRecords ListOffsets \
        Describe{Topics,Cluster,ConsumerGroups} ListConsumerGroups DeleteGroups \
        {List,Alter,Delete}ConsumerGroupOffsets; do
        tests+=("0081:$part")
    done
fi

tree=$PWD/target/librdkafka
logs=$tree/logs
tools/build-librdkafka.sh >&2
make -C "$tree/tests" -j "$(nproc)" build >&2
rm -rf "$logs"
mkdir "$logs"

# run_test NUMBER[:PART]: each test has a server of its own, since some count its topics or groups.
run_test() (
    name=$1
    part=${name:5}
    log=$logs/$name.log
    dir=$(mktemp -d)
    "$embarcadero" serve --dir "$dir/log" --kafka 127.0.0.1:0 --set kafka.auto_create=true \
        --set kafka.partitions=4 2>"$log.server" &
    server=$!
    trap 'kill "$server"; wait "$server"; rm -rf "$dir"' EXIT
    until address=$(grep -soP 'advertised as \K\S+' "$log.server"); do
        if ! kill -0 "$server" 2>/dev/null; then
            echo "$name FAILED, since the server has not started; see $log.server"
            trap - EXIT
            rm -rf "$dir"
            exit
        fi
        sleep 0.1
    done
    echo "bootstrap.servers=$address" >"$dir/test.conf"

    # The version of Kafka that a test assumes decides which of its parts run.
    case $part in
    DescribeTopics | DescribeCluster) export TEST_KAFKA_VERSION=2.2.0 ;; # From 2.3, they need ACLs.
    ?*) export TEST_KAFKA_VERSION=2.5.0 ;;
    esac
    cd "$tree/tests"
    result=FAILED
    if env RDKAFKA_TEST_CONF="$dir/test.conf" LD_LIBRARY_PATH=../src:../src-cpp TESTS="${name:0:4}" \
        ${part:+SUBTESTS="$part"} timeout 30m ./test-runner -p1 >"$log" 2>&1 &&
        grep -qaE " ${name:0:4}_\w+ +\| +PASSED" "$log" &&
        { [[ -z $part ]] || grep -qaE "do_test_$part.*: PASS" "$log"; }; then
        result=passed
    fi
    echo "$name $result"
)

for name in "${tests[@]}"; do
    while (($(jobs -rp | wc -l) >= 4)); do wait -n || true; done
    run_test "$name" | tee -a "$logs/results" &
done
wait
passed=$(grep -c passed "$logs/results" || true)
echo "$passed of ${#tests[@]} passed"
((passed == ${#tests[@]}))
