"""Kill a migration or an encryption before each of its statement_indexes in turn, and check the store after each kill.

Prints the number of kills. It runs as a separate process because it forks.
"""

import itertools
import os
import shutil
import signal
import sys
from pathlib import Path

from speakerver.store import maintenance
from speakerver.store.profiles import Store
from speakerver.store.sqlite import SqliteFile


def read_store_content(path):
    with Store(path, allow_unencrypted=True) as store:
        assert maintenance.check_store(store)[1] == []
        profiles = [
            store.read_parts(entry.info.name, "info", "voice", "digits", "retained")[1]
            for entry in store.list_entries()
        ]
        return [profile | {"secret": None} for profile in profiles], [key.name for key in store.keys.list_keys()]


def migrate_and_encrypt(path, kill_index):
    statement_indexes, write = itertools.count(), SqliteFile.execute_write

    def write_or_kill(database, *args):
        if next(statement_indexes) == kill_index:
            os.kill(os.getpid(), signal.SIGKILL)
        write(database, "PRAGMA cache_size = 10")  # forces uncommitted pages to be written to the file
        return write(database, *args)

    SqliteFile.execute_write = write_or_kill
    with Store(path, allow_unencrypted=True) as store:
        store.state.find_database()
        maintenance.encrypt_store(store, store.table.key_file)


def main(released_file, directory):
    def copy_store(name):
        for suffix in ("", ".service"):
            shutil.copy(f"{released_file}{suffix}", directory / f"{name}{suffix}")
        return directory / name

    expected = read_store_content(copy_store("reference"))
    for kill_index in itertools.count():
        path = copy_store(str(kill_index))
        if (writer_pid := os.fork()) == 0:
            try:
                migrate_and_encrypt(path, kill_index)
                os._exit(0)
            finally:
                os._exit(1)
        status = os.waitpid(writer_pid, 0)[1]
        assert read_store_content(path) == expected, kill_index
        path.unlink()
        if not os.WIFSIGNALED(status):
            assert status == 0, "the writer exited with an error"
            print(kill_index)
            return


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
