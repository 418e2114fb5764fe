# @package _global_
# Each folder in `data` is a site, which needs no setting.
{}
