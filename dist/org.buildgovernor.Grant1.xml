<!DOCTYPE node PUBLIC "-//freedesktop//DTD D-BUS Object Introspection 1.0//EN"
  "http://www.freedesktop.org/standards/dbus/1.0/introspect.dtd">
<node>
  <interface name="org.buildgovernor.Grant1">
    <property name="Id" type="t" access="read"/>
    <property name="Name" type="s" access="read"/>
    <property name="Source" type="s" access="read"/>
    <property name="Uid" type="u" access="read"/>
    <property name="User" type="u" access="read"/>
    <property name="State" type="s" access="read"/>
    <property name="Needs" type="as" access="read"/>
    <property name="Held" type="a{st}" access="read"/>
    <property name="Groups" type="as" access="read"/>
    <property name="Units" type="a{sau}" access="read"/>
    <property name="Handles" type="a{su}" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="false"/>
    </property>
    <property name="Place" type="u" access="read">
      <annotation name="org.freedesktop.DBus.Property.EmitsChangedSignal" value="false"/>
    </property>
    <property name="Jobs" type="t" access="read"/>
    <property name="Paused" type="b" access="read"/>
    <property name="Reason" type="s" access="read"/>
    <property name="Environment" type="a{ss}" access="read"/>
    <method name="Resize">
      <arg name="amounts" type="as" direction="in"/>
      <arg name="lifetime_ms" type="t" direction="in"/>
    </method>
    <method name="Pause"/>
    <method name="Resume"/>
    <method name="Cancel"/>
    <signal name="Notice">
      <arg name="line" type="s"/>
    </signal>
  </interface>
</node>
