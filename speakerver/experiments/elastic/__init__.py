"""Lee and Choi's comparison of the elastic learning rate with a constant one."""
