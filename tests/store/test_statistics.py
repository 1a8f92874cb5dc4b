"""PostgreSQL's planner statistics contain no sample of a profile."""

import psycopg

from speakerver.store.profiles import Store

BLOB_STATISTICS = """SELECT attname::text FROM pg_stats JOIN information_schema.columns
    ON (table_schema, table_name, column_name) = (schemaname, tablename, attname)
    WHERE schemaname = 'speakerver' AND data_type = 'bytea'"""


def read_sampled_columns(address, *, analyze):
    with psycopg.connect(address, autocommit=True) as connection:
        if analyze:
            connection.execute("ANALYZE speakerver.profiles, speakerver.history, speakerver.keys")
        return {column for (column,) in connection.execute(BLOB_STATISTICS)}


def test_new_store_has_no_statistics_of_blobs(postgres, create_small_store):
    assert read_sampled_columns(create_small_store(postgres.create_database()), analyze=True) == set()


def test_migration_by_non_superuser_clears_existing_statistics(copy_released_store):
    address = copy_released_store("format-2-postgres")
    with psycopg.connect(address, autocommit=True) as connection:
        connection.execute("CREATE ROLE plain_owner; ALTER SCHEMA speakerver OWNER TO plain_owner")
        for (table,) in connection.execute(
            "SELECT tablename FROM pg_tables WHERE schemaname = 'speakerver'"
        ).fetchall():
            connection.execute(f"ALTER TABLE speakerver.{table} OWNER TO plain_owner")
    assert {"name", "info", "secret"} <= read_sampled_columns(address, analyze=True)
    with Store(f"{address}?options=-c%20role%3Dplain_owner") as store:
        assert store.database.fetch_rows("SELECT current_user::text") == [("plain_owner",)]
        store.delete_profile("synthetic-tenor")
    assert read_sampled_columns(address, analyze=False) == read_sampled_columns(address, analyze=True) == set()
